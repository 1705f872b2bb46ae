"""Makes the processes that a script starts with `multiprocessing` part of its runtime.

They can then ask about their host, and what they report reaches the actor through the runtime.
"""

import atexit
import os
import pickle
import socket
import threading
from collections.abc import Callable, Hashable
from contextlib import suppress
from multiprocessing import spawn
from pathlib import Path
from typing import Any

import cloudpickle

import tpu_ray
from tpu_ray import frameworks
from tpu_ray.core.messages import Phase, Progress, Reported
from tpu_ray.frameworks.protocol import RuntimeConfig
from tpu_ray.runtime import context
from tpu_ray.runtime.imports import load_libpython, when_imported
from tpu_ray.runtime.progress import ProgressReporter
from tpu_ray.runtime.stacks import show_stack_on_request, show_stack_on_signal

_MAX_MESSAGE = 2**18
_REPORTS_REMEMBERED = 4096
_LAST_MESSAGES_S = 5
# A child's Python need not have these installed, any more than the runtime's.
_BORROW = "import runpy, sys; sys.meta_path.insert(0, runpy.run_path({!r})['_Borrowed']({!r}))".format(
    str(Path(__file__).with_name("boot.py")),
    {module.__name__: str(Path(module.__file__ or "").parents[1]) for module in (tpu_ray, cloudpickle)},
)


def adopt_children(runtime: context.Runtime) -> None:
    # One datagram a message, so that all children can share the socket without a lock.
    ours, theirs = socket.socketpair(type=socket.SOCK_DGRAM)
    relay = _Relay(runtime, ours)
    thread = threading.Thread(target=relay.run, name="tpu-ray-children", daemon=True)
    thread.start()
    owner = os.getpid()

    @atexit.register
    def pass_on_the_rest() -> None:
        if os.getpid() == owner:
            theirs.send(b"")
            thread.join(_LAST_MESSAGES_S)

    def on_start() -> None:
        relay.reporters.clear()
        runtime.progress.show_child_ended(False)

    _pass_down(runtime.config, runtime.code_folder, theirs, on_start)


def _pass_down(config: RuntimeConfig, code_folder: Path, upward: socket.socket, on_start: Callable[[], None]) -> None:
    prepare = spawn.get_preparation_data

    def prepare_with_runtime(name: str) -> dict[str, Any]:
        """A spawned child unpickles this before it imports the script, and ignores keys that it doesn't know."""
        on_start()
        steps = [OnArrival(exec, _BORROW, {}), OnArrival(_begin_spawned, config, code_folder, upward)]
        return {**prepare(name), "tpu_ray": steps}

    spawn.get_preparation_data = prepare_with_runtime
    os.register_at_fork(before=on_start, after_in_child=lambda: _begin(config, code_folder, upward))


class OnArrival:
    """Calls a function in the process that unpickles it."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self._call = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _begin_spawned(config: RuntimeConfig, code_folder: Path, upward: socket.socket) -> None:
    show_stack_on_signal(code_folder.parent)
    show_stack_on_request(code_folder.parent)
    load_libpython()
    _pass_down(config, code_folder, upward, lambda: None)
    _begin(config, code_folder, upward)


def _begin(config: RuntimeConfig, code_folder: Path, upward: socket.socket) -> None:
    assert config.framework is not None
    channel = _Upward(upward)
    progress = ProgressReporter(channel.send)
    framework = frameworks.framework_class(config.framework)(config, progress)
    context.activate(context.Runtime(config, framework, channel, progress, code_folder))
    framework.start_in_child(when_imported)


class _Upward:
    """A child's `Sender`, which leads to its runtime."""

    def __init__(self, upward: socket.socket) -> None:
        self._socket = upward

    def send(self, message: Any) -> None:
        with suppress(ConnectionError):  # The runtime has ended, and this process is next.
            self._socket.send(pickle.dumps((os.getpid(), threading.get_ident(), message)))


class _Relay:
    """Passes the children's messages on, as those of one host."""

    def __init__(self, runtime: context.Runtime, ours: socket.socket) -> None:
        self.reporters: dict[Hashable, Hashable] = {}
        """Who was first with each recent report. New children may well count their steps from 0 again."""
        self._runtime = runtime
        self._socket = ours
        self._phases: dict[int, Phase | None] = {}

    def run(self) -> None:
        while datagram := self._socket.recv(_MAX_MESSAGE):
            pid, thread, message = pickle.loads(datagram)
            match message:
                case Progress(phase=phase, ended=ended):
                    self._show_phase(pid, phase)
                    if ended:
                        self._runtime.progress.show_child_ended(True)
                case Reported(step, metrics):
                    # The children of one host take the same steps, and one speaks for all.
                    if self.reporters.setdefault((step, *metrics), (pid, thread)) == (pid, thread):
                        context.report(step, **metrics)
                    for old in list(self.reporters)[:-_REPORTS_REMEMBERED]:
                        self.reporters.pop(old, None)
                case _:
                    self._runtime.channel.send(message)

    def _show_phase(self, pid: int, phase: Phase | None) -> None:
        before, self._phases[pid] = self._phases.get(pid), phase
        if phase and phase != before:
            self._runtime.progress.enter(phase)
        if before and phase != before:
            self._runtime.progress.leave(before)
