"""The Ray actor on each host. It runs none of the user's code, so it always answers.

Each request has a thread of its own: Ray spends twice as long on a call to an asyncio actor.
"""

import ctypes
import mmap
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from tpu_ray.core import redaction
from tpu_ray.core.messages import Call, Exited, MaintenanceNotice, PreemptionNotice, Progress, Raised, Stack
from tpu_ray.frameworks.protocol import RuntimeConfig
from tpu_ray.host.probes.network import Listeners
from tpu_ray.host.probes.preemption import maintenance_notice, preemption_notice
from tpu_ray.host.probes.stack import is_stopped, read_stack
from tpu_ray.host.process import ForkServer, RuntimeProcess, in_background
from tpu_ray.host.snapshots import HostSnapshots
from tpu_ray.host.status import OutputBuffer, StatusBuffer
from tpu_ray.host.variables import FOR_RAYS_WORKERS, restore_variables

T = TypeVar("T")

MAX_CALLS = 4
"""A call keeps its thread until the runtime has replied, so the driver sends no more than these ahead."""
THREADS = MAX_CALLS + 6

_HEARTBEAT_S = 1
_GATHER_S = 0.1
_NOTICE_POLL_S = 1
_MAX_LOGGED = 2**16
# Outlives the actor, however it dies, and then removes its folder.
_CLEANER = 'exec 3<&0; (read _ <&3; sleep 1; rm -rf -- "$1") >/dev/null 2>&1 &'
_libc = ctypes.CDLL(None)


class HostActor:
    """Starts the host's runtime, relays calls to it, and reports on it."""

    def __init__(
        self,
        title: str,
        python: str | None,
        env: Mapping[str, str],
        job_variables: Mapping[str, str],
        secrets: Iterable[str] = (),
    ) -> None:
        restore_variables(job_variables)
        self._title = title
        self._python = python or sys.executable
        self._env = env
        redaction.remember_all([*secrets, *redaction.secrets_in_env(env), *self.inherited_secrets()])
        self._folder = Path(tempfile.mkdtemp(prefix="tpu-ray-", dir=env.get("TMPDIR")))
        watched, self._cleaner_pipe = os.pipe()
        subprocess.run(["/bin/sh", "-c", _CLEANER, "sh", self._folder], stdin=watched, start_new_session=True)
        os.close(watched)
        self._server: ForkServer | None = None
        self._runtime: RuntimeProcess | None = None
        self._listeners: Listeners | None = None
        self._left_out: list[str] = []
        self._snapshots = HostSnapshots()
        self._closed = threading.Event()
        self._output = OutputBuffer()
        self._buffer = StatusBuffer()
        # A request that was meant for an earlier runtime finds nothing here, and gets an empty answer.
        self._by_generation: dict[int, tuple[RuntimeProcess, StatusBuffer]] = {}

    def __repr__(self) -> str:
        return self._title

    def ping(self) -> None:
        pass

    def inherited_secrets(self) -> list[str]:
        """The driver masks them too, since whatever a runtime prints, raises or returns may hold one."""
        return list(redaction.inherited_secrets(os.environ))

    def probe(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Runs one of our own probes on this host."""
        return function(*args, **kwargs)

    def with_snapshots(self, method: Callable[..., T], *args: Any) -> T:
        """Runs a method of `HostSnapshots`, for the driver or for another host."""
        return method(self._snapshots, *args)

    def stop_listening(self) -> None:
        if self._listeners:
            self._listeners.close()
        self._listeners = None

    def listen(self, address: str, ports: list[int]) -> list[int]:
        """Answers on these ports, and no longer on those given before. Returns the ones that are taken."""
        self.stop_listening()
        self._listeners = Listeners(address, ports)
        return self._listeners.taken

    def start(self, generation: int, config: RuntimeConfig, stale_variables: list[str]) -> None:
        """Returns at once; calls queue up until the runtime is there."""
        is_first = self._runtime is None
        self._end_runtime()
        # Which variables are stale depends on the number of slices.
        if self._server and (self._server.process.poll() is not None or self._left_out != stale_variables):
            self._server.close()
            self._server = None
        if self._server is None:
            self._left_out = stale_variables
            left_out = {*stale_variables, *FOR_RAYS_WORKERS}
            inherited = {name: value for name, value in os.environ.items() if name not in left_out}
            env = {**inherited, "PYTHONUNBUFFERED": "1", **self._env, "TMPDIR": str(self._folder)}
            python = os.path.expanduser(self._python)
            self._server = ForkServer(python, env, self._output, lambda: self._buffer.has_update.set())
        self._buffer.close()
        self._buffer = StatusBuffer()
        self._runtime = RuntimeProcess(self._server, config, self._output, self._buffer, self._snapshots.files)
        self._by_generation = {generation: (self._runtime, self._buffer)}
        if is_first:
            in_background(self._watch_for_notice)

    def call(self, request: bytes, *payloads: bytes | np.ndarray) -> bytes:
        """Payloads that are large or this host's own come as arguments, which Ray fetches from its object store."""
        generation, *fields = pickle.loads(request)
        if not (current := self._by_generation.get(generation)):
            return b""
        runtime, buffer = current
        call = Call(*fields)
        call.payloads.extend(map(pickle.PickleBuffer, payloads))  # type: ignore[arg-type]  # They arrive as bytes.
        answered = buffer.expect_reply(call.number)
        runtime.send(call)
        for payload in payloads:
            if isinstance(payload, np.ndarray):
                unmap(payload)
        answered.get()
        return buffer.take(self._take_output) if generation in self._by_generation else b""

    def poll(self, generation: int, round_s: float) -> bytes:
        """Answers with or without status, which makes it the heartbeat. Only what is urgent comes before `round_s`."""
        if not (current := self._by_generation.get(generation)):
            return b""
        runtime, buffer = current
        if buffer.wait_for_update(max(_HEARTBEAT_S, round_s)):
            buffer.urgent.wait(max(_GATHER_S, round_s))
        stopped = bool(runtime.pid and not buffer.exited and is_stopped(runtime.pid))
        return buffer.take_heartbeat(self._take_output, stopped) if generation in self._by_generation else b""

    def inspect(self) -> tuple[Progress, Stack]:
        stack = Stack()
        if self._runtime and self._server and not self._buffer.exited:
            pid = self._runtime.pid or self._server.process.pid
            # A script that is exiting drops its handler at any moment, and the signal would then kill it.
            if not self._buffer.progress().ended:
                stack = read_stack(pid, self._folder, emulated=self._runtime.is_emulated)
            stack = replace(stack, inside=self._runtime.inquire())
        return self._buffer.progress(), stack

    def expects_sigterm(self) -> bool:
        return bool(self._runtime and not self._buffer.exited and self._runtime.inquire().expects_sigterm)

    def terminate(self, wait_s: float) -> Raised | bool:
        return self._runtime is None or self._runtime.terminate(wait_s)

    def exit_runtime(self, wait_s: float) -> bool:
        """Asks an idle runtime to end as a program does, and says whether it has."""
        return self._runtime is None or self._runtime.exit(wait_s)

    def stop(self) -> tuple[str, Exited | None]:
        """Returns the runtime's last output, and its exit if it had died by itself."""
        had_died = self._runtime and self._runtime.has_died()
        self._end_runtime()
        return self._take_output(), self._buffer.exited if had_died else None

    def close(self) -> None:
        self._closed.set()
        self._end_runtime()
        if self._server:
            self._server.end()
        self._buffer.close()
        self._snapshots.release()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _end_runtime(self) -> None:
        self._by_generation = {}
        if self._runtime:
            self._runtime.stop()

    def _take_output(self) -> str:
        if output := self._output.take_lines():
            print(redaction.redact(output)[-_MAX_LOGGED:], end="", flush=True)
        return output

    def _watch_for_notice(self) -> None:
        maintenance = None
        while not self._closed.is_set():
            if reason := preemption_notice():
                self._buffer.post(PreemptionNotice(reason, takes_host=True))
            # Over and over, since each runtime has a buffer of its own.
            before, maintenance = maintenance, maintenance_notice()
            if before or maintenance:
                self._buffer.post(MaintenanceNotice(maintenance))
            self._closed.wait(_NOTICE_POLL_S)


def unmap(stored: np.ndarray) -> None:
    """Each page of the store that a process has touched counts as its memory, until this.

    Only for what `store` has put: shared pages keep their content, where a process's own would lose it.
    """
    skipped = -stored.ctypes.data % mmap.PAGESIZE
    length = max(0, stored.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    _libc.madvise(ctypes.c_void_p(stored.ctypes.data + skipped), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
