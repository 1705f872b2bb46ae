"""Undoes what Ray does to the variables of an actor that holds TPU chips."""

import os
from collections.abc import Mapping
from contextlib import suppress

import psutil

_MASKS = ("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES")
_BOUNDS = ("TPU_CHIPS_PER_HOST_BOUNDS", "TPU_HOST_BOUNDS")
REWRITTEN_BY_RAY = (*_MASKS, *_BOUNDS)


def restore_chip_variables(job_variables: Mapping[str, str]) -> None:
    """Ray narrows the chips that it shows an actor, which on tpu7x cuts the host out of its slice.

    Its switch for that needs a runtime_env, with which a worker can't be one that Ray has ready, and imports Ray twice.
    """
    original = {name: os.environ[name] for name in _BOUNDS if name in os.environ}
    with suppress(psutil.Error):
        original = psutil.Process(os.getppid()).environ() or original
    for name in REWRITTEN_BY_RAY:
        if (value := job_variables.get(name, original.get(name))) is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
