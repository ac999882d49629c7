"""The one error that users are meant to see."""


class UserError(ValueError):
    """A mistake in what the user asked for. The message names the cause and the remedy."""
