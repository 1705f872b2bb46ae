"""Makes a multi-host TPU slice behave like one machine."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tpu_ray.diagnosis.finding import GangError
    from tpu_ray.workload import Rows, Workload

__all__ = ["GangError", "Rows", "Workload"]

# Imported on first use: runtimes and `tpu-ray --help` must not load Ray.
_HOMES = {
    "GangError": "diagnosis.finding",
    "Rows": "workload",
    "Workload": "workload",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'tpu_ray' has no attribute {name!r}")
    return getattr(import_module(f"tpu_ray.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
