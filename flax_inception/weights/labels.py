"""The names of a head's classes."""


class ClassNumbers(tuple[str, ...]):
    """`0`, `1`, ... in place of names that nobody has stated. They are never matched as names."""

    @classmethod
    def up_to(cls, count: int) -> "ClassNumbers":
        return cls(map(str, range(count)))
