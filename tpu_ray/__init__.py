"""Makes a multi-host TPU slice behave like one machine. Only the names in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tpu_ray.checkpoint.reading import load_weights, read_checkpoint
    from tpu_ray.core.errors import GangError
    from tpu_ray.emulator.pod import emulate
    from tpu_ray.frameworks.partitioning import specs_by_path
    from tpu_ray.gang.calls import per_host
    from tpu_ray.gang.gang import reserve
    from tpu_ray.runtime.context import current_host, device_memory, log_params, report
    from tpu_ray.training.api import train
    from tpu_ray.training.config import TrainConfig
    from tpu_ray.workload import Rows, Workload

__all__ = [
    "GangError",
    "Rows",
    "TrainConfig",
    "Workload",
    "current_host",
    "device_memory",
    "emulate",
    "load_weights",
    "log_params",
    "per_host",
    "read_checkpoint",
    "report",
    "reserve",
    "specs_by_path",
    "train",
]

# Imported on first use: runtimes and `tpu-ray --help` must not load Ray.
_HOMES = {
    "GangError": "core.errors",
    "Rows": "workload",
    "TrainConfig": "training.config",
    "Workload": "workload",
    "current_host": "runtime.context",
    "device_memory": "runtime.context",
    "emulate": "emulator.pod",
    "load_weights": "checkpoint.reading",
    "log_params": "runtime.context",
    "per_host": "gang.calls",
    "read_checkpoint": "checkpoint.reading",
    "report": "runtime.context",
    "reserve": "gang.gang",
    "specs_by_path": "frameworks.partitioning",
    "train": "training.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tpu_ray' has no attribute {name!r}")
    return getattr(import_module(f"tpu_ray.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
