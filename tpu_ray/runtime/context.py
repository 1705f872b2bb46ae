"""What code running on a host can ask about it."""

import signal
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, field, fields, is_dataclass
from pathlib import Path
from typing import Any

from tpu_ray.core.messages import DeviceMemory, MemoryRead, ParamsLogged, PreemptionNotice, Reported
from tpu_ray.core.signals import handle_in_this_process
from tpu_ray.frameworks.protocol import Framework, RuntimeConfig
from tpu_ray.runtime.channel import Sender
from tpu_ray.runtime.progress import ProgressReporter

_EVERY_S = 10
# Slow readings come more rarely, so that they take no more than 1% of the time.
_PAUSE_PER_WORK = 100


class MemoryMeter:
    """Reads the devices now and then while code reports its steps, since a running call takes no other."""

    def __init__(self) -> None:
        self._due_at = 0.0

    def read_if_due(self, framework: Framework, channel: Sender) -> None:
        began = time.monotonic()
        # To start the devices takes every host, and is for the user's code to do.
        if began < self._due_at or not framework.has_started_devices():
            return
        self._due_at = began + _EVERY_S
        with suppress(Exception):  # Nobody asked for this reading, so it must not end a job.
            channel.send(MemoryRead(framework.device_memory()))
        self._due_at = began + max(_EVERY_S, _PAUSE_PER_WORK * (time.monotonic() - began))


@dataclass(frozen=True)
class Host:
    """What `current_host` gives."""

    rank: int
    """The worker id, counted on across slices. Every message names hosts by it."""
    slice_index: int
    worker_id: int
    process_index: int
    """The framework's own numbering, which the slice assigns. It is not the rank. On an isolated host it is 0.
    Only JAX's devices know it, so in a script, reading it starts them."""
    num_hosts: int
    address: str
    """Where the other hosts reach it."""

    def __getattr__(self, name: str) -> int:
        """Fills in the field that `current_host` has left out."""
        if name != "process_index":
            raise AttributeError(f"'Host' object has no attribute {name!r}", name=name, obj=self)
        index = vars(self)[name] = _process_index()
        return index

    def __reduce__(self) -> tuple[type["Host"], tuple[Any, ...]]:
        return Host, astuple(self)  # With every field, since no other process could fill one in.


@dataclass
class Runtime:
    """All that a runtime keeps from call to call."""

    config: RuntimeConfig
    framework: Framework | None
    channel: Sender
    progress: ProgressReporter
    code_folder: Path
    snapshot_descriptors: Sequence[int] = ()
    call_number: int = 0
    is_idle: bool = True
    """None of the user's code is running."""
    process_index: int | None = None
    """As last seen, since a script's devices are gone while it exits."""
    attachments: list[bytes] = field(default_factory=list)
    objects: dict[int, Any] = field(default_factory=dict)
    memory_meter: MemoryMeter = field(default_factory=MemoryMeter)

    def announce_sigterm(self, enabled: bool) -> None:
        """While enabled, SIGTERM tells the driver of a preemption, and does not end the runtime."""
        notice = PreemptionNotice("its runtime received SIGTERM", takes_host=False)
        if enabled:  # From a thread, since the handler may have interrupted a send.
            handle_in_this_process(
                signal.SIGTERM, lambda *_: threading.Thread(target=self.channel.send, args=[notice]).start()
            )
        else:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)


_runtime: Runtime | None = None


def activate(runtime: Runtime) -> None:
    global _runtime
    _runtime = runtime


def this_runtime() -> Runtime:
    if _runtime is None:
        raise RuntimeError("This works only on a host: inside a gang call, or in a script run by `tpu-ray exec`.")
    return _runtime


def current_host() -> Host:
    runtime = this_runtime()
    config = runtime.config
    slice_index, worker_id = divmod(config.rank, config.shape.hosts)
    # A script may read its rank and go on to set flags, which started devices would ignore.
    is_early = runtime.framework and not runtime.framework.has_started_devices()
    index = config.process_id if is_early else _process_index()
    host = Host(config.rank, slice_index, worker_id, index, config.num_hosts, config.address)
    if is_early:
        del vars(host)["process_index"]
    return host


def _process_index() -> int:
    runtime = this_runtime()
    if runtime.process_index is not None:
        return runtime.process_index
    return runtime.framework.process_index() if runtime.framework else runtime.config.process_id


def report(step: int, **metrics: Any) -> None:
    """Marks a step as finished, for the watchdog and MLflow. Off a host it does nothing, so scripts stay portable."""
    if _runtime is None:
        return
    # Converting waits for the device, so the step has really finished by the time it is reported.
    values = {name: _number(name, value) for name, value in metrics.items()}
    _runtime.progress.finished(int(step), dispatched=int(step), reported_in=_runtime.call_number)
    _runtime.channel.send(Reported(int(step), values, time.monotonic()))
    if _runtime.framework:
        _runtime.memory_meter.read_if_due(_runtime.framework, _runtime.channel)


def log_params(params: Mapping[str, Any] | Any = None, /, **more: Any) -> None:
    """Records a script's settings: a mapping, a dataclass or argparse's result. Off a host it does nothing."""
    if _runtime is not None:
        given = params if hasattr(params, "items") or is_dataclass(params) else vars(params) if params else {}
        _runtime.channel.send(ParamsLogged(_plain(given) | _plain(more)))


def _plain(value: Any) -> Any:
    """The driver may lack the script's classes."""
    if is_dataclass(value) and not isinstance(value, type):
        value = {own.name: getattr(value, own.name, None) for own in fields(value)}
    if hasattr(value, "items") and not isinstance(value, type):  # ml_collections' configs are no `Mapping`.
        return {str(name): _plain(own) for name, own in value.items()}
    return value if type(value) in (bool, int, str, type(None)) else str(value)


def _number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"The metric {name!r} must be one number, not {type(value).__name__}: {error}") from None


def device_memory() -> list[DeviceMemory]:
    """A reading for each of this host's devices."""
    return _framework().device_memory()


def hold_probe(num_bytes: int) -> tuple[list[DeviceMemory], list[str]]:
    """The readings while every local device holds this much, and the devices that lost some of it."""
    with _framework().hold_pattern(num_bytes) as faulty:
        return device_memory(), faulty


def sum_of_ranks() -> int:
    """One collective, to which each device adds its host's rank plus one."""
    return _framework().sum_over_devices(this_runtime().config.rank + 1)


def on_host(rank: int, function: Callable[..., Any], *args: Any) -> Any:
    return function(*args) if this_runtime().config.rank == rank else None


def wait_for_devices() -> None:
    if framework := this_runtime().framework:
        framework.wait_for_devices()


def _framework() -> Framework:
    framework = this_runtime().framework
    if framework is None:
        raise RuntimeError("Devices are reached through a framework, and this gang was reserved without one.")
    return framework
