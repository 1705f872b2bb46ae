"""The error for what a user typed or supplied."""


class InputError(ValueError):
    """Bad usage or input. Commands print the message alone and exit 2."""


def newer_format(what: object, version: object, newest: int) -> InputError:
    """For stored data that a later tpu_ray wrote."""
    return InputError(f"{what} has format version {version}, and this tpu_ray reads up to {newest}. Upgrade tpu_ray.")
