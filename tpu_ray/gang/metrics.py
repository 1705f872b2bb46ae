"""A gang's progress and memory as Ray metrics. Events only store a value, and a thread of its own hands them to Ray."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.metrics import Gauge
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tpu_ray.cluster.ray_internals import DRIVERS_KEEP_EXPORTING, set_job_note
from tpu_ray.core.errors import Diagnosis
from tpu_ray.core.messages import DeviceMemory
from tpu_ray.gang.observer import Observer
from tpu_ray.slices.inventory import LiveSlice

# These names and labels are public. Ray puts "ray_" before each name.
_GANG_LABELS = ("slice", "emulated", "job_id")
_DEVICE_LABELS = (*_GANG_LABELS, "rank", "device")
OF_GANG = {
    "tpu_ray_step": "The last step that has finished.",
    "tpu_ray_step_time_seconds": "The time that a step takes.",
    "tpu_ray_restarts": "How often the gang's runtimes have been restarted.",
    "tpu_ray_slices": "The number of slices that the gang holds.",
}
OF_DEVICE = {
    "tpu_ray_device_memory_used_bytes": "Device memory in use.",
    "tpu_ray_device_memory_peak_bytes": "The most device memory that has been in use.",
    "tpu_ray_device_memory_limit_bytes": "The device's usable memory.",
}

Sample = tuple[str, float, dict[str, str]]
"""A gauge's name, its value and its labels."""

# Ray drops a gauge that was not set since its last export, which is every 10 s unless configured otherwise.
_MIN_PAUSE_S = 1
_MAX_PAUSE_S = 5
_PAUSE_PER_WORK = 100
# Reports arrive in batches, so the time of a step is a mean over this many refreshes.
_MARKS_KEPT = 6


class Gauges:
    """Ray's gauges for one gang."""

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


class GangMetrics:
    """The latest values. None is unknown."""

    def __init__(self) -> None:
        self.step: int | None = None
        self.step_s: float | None = None
        self.restarts = self.slices = 0
        self.devices: dict[tuple[int, str], DeviceMemory] = {}
        self._reporter: int | None = None
        self._mark: tuple[int, float] | None = None
        self._marks: deque[tuple[int, float]] = deque(maxlen=_MARKS_KEPT)

    def reported(self, rank: int, step: int) -> None:
        """Follows the host that is ahead, since a script may report from all hosts or from any one."""
        if self._mark is None or step > self._mark[0]:
            self._mark = step, time.monotonic()
            if not self._marks:
                self._marks.append(self._mark)
        elif rank == self._reporter and step < self._mark[0]:
            self._mark = step, time.monotonic()
            self._marks = deque([self._mark], _MARKS_KEPT)
        else:
            return
        self.step, self._reporter = step, rank

    def time_steps(self) -> None:
        marks, mark = self._marks, self._mark
        if marks and mark and mark[0] > marks[-1][0]:
            marks.append(mark)
            self.step_s = (mark[1] - marks[0][1]) / (mark[0] - marks[0][0])

    def restarted(self) -> None:
        self.restarts += 1
        self.devices, self._mark, self._marks = {}, None, deque(maxlen=_MARKS_KEPT)


class MeteredObserver(Observer):
    """Passes everything on, and publishes the latest values as Ray metrics."""

    def __init__(self, inner: Observer) -> None:
        self.latest = GangMetrics()
        self.run_name: str | None = None
        """For `tpu-ray status`."""
        self._inner = inner
        self._listeners: tuple[Callable[..., None], ...] = ()
        self._labels: list[dict[str, str]] = []
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="tpu-ray-metrics", daemon=True)

    def status(self, text: str) -> None:
        self._inner.status(text)

    def warning(self, diagnosis: Diagnosis) -> None:
        self._inner.warning(diagnosis)

    def output(self, lines: list[tuple[list[int], str]]) -> None:
        self._inner.output(lines)

    def event(self, name: str, **fields: Any) -> None:
        if name == "report":
            self.latest.reported(fields["rank"], fields["step"])
        elif name == "step" and "train/step_time_s" in fields["metrics"]:
            self.latest.step, self.latest.step_s = fields["step"], fields["metrics"]["train/step_time_s"]
        elif name == "restart":
            self.latest.restarted()
        self._inner.event(name, **fields)
        for listener in self._listeners:
            listener(name, **fields)

    @contextmanager
    def listening(self, listener: Callable[..., None]) -> Iterator[None]:
        """It gets each event too, as `event` does."""
        before, self._listeners = self._listeners, (*self._listeners, listener)
        try:
            yield
        finally:
            self._listeners = before

    def memory(self, readings: Sequence[DeviceMemory]) -> None:
        self.latest.devices.update({(reading.rank, reading.device): reading for reading in readings})
        self._inner.memory(readings)

    def placed(self, slices: Sequence[LiveSlice], job_id: str) -> None:
        """Starts to publish, or goes on under the names of other slices."""
        self.latest.slices, self.latest.devices = len(slices), {}
        self._labels = [
            {"slice": live.name, "emulated": str(live.emulated).lower(), "job_id": job_id}
            for live in slices
            for _ in live.members
        ]
        if self._thread.ident is None:
            self._thread.start()

    def close(self) -> None:
        self._closed.set()
        if self._thread.is_alive():
            self._thread.join(_MAX_PAUSE_S)

    def _run(self) -> None:
        publish = open_gauges()
        while ray.is_initialized():
            last, began = self._closed.is_set(), time.monotonic()
            publish(self._samples())
            self._note_run(is_over=last)
            if last:
                return
            work_s = time.monotonic() - began
            self._closed.wait(min(max(_MIN_PAUSE_S, _PAUSE_PER_WORK * work_s), _MAX_PAUSE_S))

    def _note_run(self, *, is_over: bool) -> None:
        step = self.latest.step
        parts = [self.run_name and f"run {self.run_name}", None if step is None else f"at step {step}"]
        with suppress(RayError, AttributeError):  # Ray may be shutting down.
            set_job_note(self._labels[0]["job_id"], None if is_over else " ".join(filter(None, parts)))

    def _samples(self) -> list[Sample]:
        latest, by_rank = self.latest, self._labels
        latest.time_steps()
        samples = _known(OF_GANG, (latest.step, latest.step_s, latest.restarts, latest.slices), by_rank[0])
        # The gang may have changed its size since the labels were taken.
        for reading in [own for own in list(latest.devices.values()) if own.rank < len(by_rank)]:
            labels = {**by_rank[reading.rank], "rank": str(reading.rank), "device": reading.device}
            samples += _known(OF_DEVICE, (reading.bytes_used, reading.peak_bytes, reading.bytes_limit), labels)
        return samples


def _known(names: Iterable[str], values: Sequence[float | None], labels: dict[str, str]) -> list[Sample]:
    return [(name, float(value), labels) for name, value in zip(names, values, strict=True) if value is not None]
