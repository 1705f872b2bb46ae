"""Hands values to Ray's metrics."""

from collections.abc import Callable

import ray
from ray.util.metrics import Gauge
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tpu_ray.cluster.ray_internals import DRIVERS_KEEP_EXPORTING

# These names and labels are public. Ray puts "ray_" before each name.
_GANG_LABELS = ("slice", "emulated", "job_id")
_DEVICE_LABELS = (*_GANG_LABELS, "rank", "device")
OF_GANG = {
    "tpu_ray_step": "The last step that has finished.",
    "tpu_ray_step_time_seconds": "The time that a step takes.",
    "tpu_ray_restarts": "How often the gang's runtimes have been restarted.",
}
OF_DEVICE = {
    "tpu_ray_device_memory_used_bytes": "Device memory in use.",
    "tpu_ray_device_memory_peak_bytes": "The most device memory that has been in use.",
    "tpu_ray_device_memory_limit_bytes": "The device's usable memory.",
}

Sample = tuple[str, float, dict[str, str]]
"""A gauge's name, its value and its labels."""


class Gauges:
    def __init__(self) -> None:
        self._by_name = {name: Gauge(name, meaning, _GANG_LABELS) for name, meaning in OF_GANG.items()}
        self._by_name |= {name: Gauge(name, meaning, _DEVICE_LABELS) for name, meaning in OF_DEVICE.items()}

    def set(self, samples: list[Sample]) -> None:
        for name, value, labels in samples:
            self._by_name[name].set(value, labels)


def open_gauges() -> Callable[[list[Sample]], object]:
    """They last as long as what is returned."""
    if DRIVERS_KEEP_EXPORTING:
        return Gauges().set
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
    options = {"num_cpus": 0, "scheduling_strategy": here, "max_restarts": -1, "enable_task_events": False}
    actor = ray.remote(Gauges).options(**options).remote()
    return lambda samples: actor.set.remote(samples)  # type: ignore[attr-defined]
