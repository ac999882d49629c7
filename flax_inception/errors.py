"""The one error that users are meant to see."""


class UserError(ValueError):
    """A mistake in what the user asked for. The message names the cause and the remedy.

    Example:
        try:
            fi.create("inception_v5")
        except fi.UserError as error:
            print(error)
    """
