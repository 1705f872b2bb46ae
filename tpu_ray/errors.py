"""The error for what a user typed or supplied."""


class InputError(ValueError):
    """Bad usage or input. Commands print the message alone and exit 2."""
