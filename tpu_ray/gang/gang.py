"""The public interface of a gang, and how a notebook shows one."""

import atexit
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self

from tpu_ray.cluster.reservation import require_connection
from tpu_ray.core.markup import table
from tpu_ray.core.timeouts import Timeouts
from tpu_ray.diagnosis.memory_report import Readings
from tpu_ray.gang.calls import Handle, PendingCall
from tpu_ray.gang.controller import GangController
from tpu_ray.gang.observer import Observer
from tpu_ray.gang.spec import GangSpec
from tpu_ray.runtime import serialization
from tpu_ray.slices.shape import resolve_slice

_RESTART = "The gang's runtimes were stopped. Call gang.restart() to start new ones."
_open_gangs: set["Gang"] = set()

_MAX_HOSTS = 16


def reserve(
    name: str,
    *,
    framework: str | None = "jax",
    env: Mapping[str, str] | None = None,
    python: str | None = None,
    num_slices: int = 1,
    isolated: bool = False,
    skip_checks: Collection[str] = (),
    timeouts: Mapping[str, float] | None = None,
    min_slices: int | None = None,
) -> "Gang":
    """Takes an intact, idle slice, checks it, and starts a runtime on each of its hosts."""
    python = None if python is None else str(python)
    shape, env = resolve_slice(name), dict(env or {})
    spec = GangSpec(
        shape, framework, env, python, num_slices, skip_checks, Timeouts.of(timeouts), isolated, min_slices=min_slices
    )
    require_connection()
    controller = GangController(spec, observer := _WaitingForOwnSlice(shape.name))
    try:
        controller.reserve()
        observer.has_reserved = True
        controller.start()
    except BaseException:
        controller.close()
        raise
    gang = Gang(controller)
    _open_gangs.add(gang)
    atexit.register(gang.close)
    return gang


def close_gangs() -> None:
    """All that `reserve` has given in this process."""
    for gang in list(_open_gangs):
        gang.close()


class _WaitingForOwnSlice(Observer):
    """A notebook's cell that is run again would wait for the gang that it reserved the first time."""

    def __init__(self, slice_name: str) -> None:
        self._slice_name = slice_name
        self.has_reserved = False

    def status(self, text: str) -> None:
        held = any(gang._controller.spec.shape.name == self._slice_name for gang in list(_open_gangs))
        advise = held and not self.has_reserved
        super().status(f"{text}. This process holds one itself: gang.close() releases it." if advise else text)


class Gang:
    """Every call runs on all hosts, in one order, and gives a list of results by rank."""

    def __init__(self, controller: GangController) -> None:
        self._controller = controller

    @property
    def num_hosts(self) -> int:
        return self._controller.num_hosts

    def run(
        self,
        fn: Callable[..., Any],
        /,
        *args: Any,
        kwargs: dict[str, Any] | None = None,
        timeout_s: float | None = None,
    ) -> list[Any]:
        return self._wait(self.submit(fn, *args, kwargs=kwargs, timeout_s=timeout_s))

    def submit(
        self,
        fn: Callable[..., Any],
        /,
        *args: Any,
        kwargs: dict[str, Any] | None = None,
        timeout_s: float | None = None,
    ) -> PendingCall:
        """`run` without waiting. `timeout_s` counts from when the calls before this one have ended."""
        if not callable(fn):
            raise TypeError(f"A gang runs a function, not {type(fn).__name__}. Pass the function, without calling it.")
        return self._controller.submit(fn, *args, kwargs=kwargs, timeout_s=timeout_s)

    def spawn(
        self,
        cls: Callable[..., Any],
        /,
        *args: Any,
        kwargs: dict[str, Any] | None = None,
        timeout_s: float | None = None,
    ) -> Any:
        """Keeps an instance on each host. Calling a method of what this returns is a gang call."""
        spawned = _Spawned(self, getattr(cls, "__name__", "object"))
        key = self._controller.objects.register(spawned)
        self._wait(
            self._controller.submit(
                serialization.spawn, key, cls, args, kwargs or {}, name=spawned._name, timeout_s=timeout_s
            )
        )
        return spawned

    def memory(self) -> Readings:
        """A reading for each device, by rank."""
        return Readings(self._controller.read_memory())

    def check_health(self) -> None:
        """Raises GangError if a failure has stopped the runtimes. It makes no call, so it never waits."""
        self._controller.running().raise_if_stopped()

    def restart(self) -> None:
        """New runtimes on the same hosts. Spawned objects are gone."""
        self._controller.observer.latest.restarted()
        try:
            self._controller.start()
        except KeyboardInterrupt as interrupt:
            self._controller.stop_runtimes("a restart was interrupted")
            interrupt.add_note(_RESTART)
            raise interrupt.with_traceback(None) from None

    def close(self) -> None:
        """Ends the runtimes and releases the slice."""
        _open_gangs.discard(self)
        atexit.unregister(self.close)
        self._controller.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{gang_line(self._controller)}>"

    def _repr_html_(self) -> str:
        return gang_html(self._controller)

    def _wait(self, pending: PendingCall) -> list[Any]:
        try:
            return pending.result()
        except KeyboardInterrupt as interrupt:
            # Left running, the call would hold up every later one, with nobody waiting for it.
            if not pending.done():
                self._controller.stop_runtimes("a call was interrupted")
                interrupt.add_note(_RESTART)
            # The frames below only show the wait, and would push the note off a notebook's screen.
            raise interrupt.with_traceback(None) from None


class _Spawned(Handle):
    """What `Gang.spawn` gives."""

    def __init__(self, gang: Gang, name: str) -> None:
        self._gang = gang
        self._name = name

    def __getattr__(self, method: str) -> Callable[..., list[Any]]:
        # Notebooks and pickle probe for special methods, and each probe would be a gang call.
        if method.startswith("_"):
            raise AttributeError(method)

        def call(*args: Any, **kwargs: Any) -> list[Any]:
            name = f"{self._name}.{method}"
            return self._gang._wait(
                self._gang._controller.submit(serialization.call_method, self, method, args, kwargs, name=name)
            )

        return call

    def __repr__(self) -> str:
        return f"<{self._name} on every host>"


def gang_line(controller: GangController) -> str:
    """It asks no host, so it is safe while a call runs."""
    spec = controller.spec
    if not controller.holds_slice:
        return f"Gang on {spec.shape.name}: released"
    count = f"{spec.num_slices} x " if spec.num_slices > 1 else ""
    emulated = " (emulated)" if controller.emulated else ""
    hosts = controller.num_hosts
    parts = f"{hosts} host{'s' * (hosts > 1)}, {spec.num_devices} device{'s' * (spec.num_devices > 1)}"
    return (
        f"Gang on {count}{spec.shape.name}{emulated}: {parts}, {spec.framework or 'no framework'}, {_state(controller)}"
    )


def gang_html(controller: GangController) -> str:
    hosts = [(live, node) for live in controller.slices for node in live.members] if controller.holds_slice else []
    rows = [
        [str(rank), live.name, str(node.worker_id), node.address, f"{node.resources['TPU']:g}"]
        for rank, (live, node) in enumerate(hosts[:_MAX_HOSTS])
    ]
    notes = [f"The first {len(rows)} of {len(hosts)} hosts are shown."] if len(rows) < len(hosts) else []
    return table(gang_line(controller), rows, ["host", "slice", "worker id", "address", "chips"] if rows else [], notes)


def _state(controller: GangController) -> str:
    if controller.dispatcher is None:
        return "stopped. Call restart()"
    if failure := controller.dispatcher.failure:
        return f"stopped: {failure.diagnosis.summary}. Call restart()"
    return "running"
