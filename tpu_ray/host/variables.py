"""Undoes what Ray does to an actor's variables, so that a runtime gets those that it would get over SSH."""

import os
from collections.abc import Mapping
from contextlib import suppress

import psutil

_MASKS = ("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES")
_BOUNDS = ("TPU_CHIPS_PER_HOST_BOUNDS", "TPU_HOST_BOUNDS")
# Ray sets these to 1 for an actor that asks for no CPU.
_THREADS = ("OMP_NUM_THREADS", *os.environ.get("RAY_NUM_THREADS_ENV_VARS", "").replace(",", " ").split())
# Older releases empty these for an actor that has no such device.
_OTHER_DEVICES = (
    "ASCEND_RT_VISIBLE_DEVICES",
    "CUDA_VISIBLE_DEVICES",
    "HABANA_VISIBLE_MODULES",
    "HIP_VISIBLE_DEVICES",
    "NEURON_RT_VISIBLE_CORES",
    "ONEAPI_DEVICE_SELECTOR",
    "RBLN_DEVICES",
)
REWRITTEN_BY_RAY = (*_MASKS, *_BOUNDS, *_THREADS, *_OTHER_DEVICES, "PYTHONBREAKPOINT")
FOR_RAYS_WORKERS = (
    "RAY_CLIENT_MODE",
    "RAY_JOB_ID",
    "RAY_LD_PRELOAD_ON_WORKERS",
    "RAY_RAYLET_PID",
    "SPT_NOENV",
)
"""The actor needs these, and a runtime is no worker."""


def restore_variables(job_variables: Mapping[str, str]) -> None:
    """To the job's values, or else the raylet's. Ray narrows the chips too, which on tpu7x cuts a host from its slice.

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
