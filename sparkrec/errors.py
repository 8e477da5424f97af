"""The exception type for errors that the user can correct."""


class InputError(ValueError):
    """Invalid input or settings. The CLI prints the message, with no traceback, and exits 2."""
