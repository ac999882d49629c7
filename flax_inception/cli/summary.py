def summary() -> None:
    raise NotImplementedError
