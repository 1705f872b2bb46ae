"""The actor's side of its fork server and runtime."""

import json
import os
import pickle
import selectors
import signal
import socket
import subprocess
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import cloudpickle
import psutil

import tpu_ray
from tpu_ray.core.messages import EXIT, Call, Exited, Inside, Raised, Started
from tpu_ray.frameworks.protocol import RuntimeConfig
from tpu_ray.host.probes.memory import out_of_memory_kills
from tpu_ray.host.probes.stack import is_dead
from tpu_ray.host.status import OutputBuffer, StatusBuffer
from tpu_ray.runtime.channel import Channel
from tpu_ray.runtime.snapshot_file import SnapshotFiles

_BOOT = Path(tpu_ray.__file__).parent / "runtime" / "boot.py"
_BORROWED = {module.__name__: str(Path(module.__file__ or "").parents[1]) for module in (tpu_ray, cloudpickle)}
_PIPE_BYTES = 2**16
_LAST_MESSAGES_S = 0.5
_INQUIRY_S = 0.5
_POLL_S = 0.05


def in_background(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread


class ForkServer:
    """The process that has done the imports, and from which runtimes are forked."""

    def __init__(self, python: str, env: dict[str, str], output: OutputBuffer, on_output: Callable[[], None]) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        printed, printing = os.pipe()
        os.set_blocking(printed, False)
        self._printed = open(printed, "rb", buffering=0)  # noqa: SIM115
        self._reading = threading.Lock()
        self._output = output
        self._on_output = on_output
        try:
            self.process = subprocess.Popen(
                [python, "-P", _BOOT, str(theirs.fileno()), json.dumps(_BORROWED)],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=printing,
                stderr=printing,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        finally:
            theirs.close()
            os.close(printing)
        in_background(self._follow_output)

    def read_output(self) -> bool:
        """Afterwards the buffer has all that has been printed. False once no process is left that could print."""
        with self._reading:
            chunk: bytes | None = b"" if self._printed.closed else self._printed.read(_PIPE_BYTES)
            if chunk:
                self._output.add(chunk)
                self._on_output()
        return chunk != b""

    def fork(self, config: RuntimeConfig, descriptors: list[int]) -> None:
        with suppress(OSError):  # If it has died, `answer` says so.
            socket.send_fds(self._control, [pickle.dumps(config)], descriptors)

    def answer(self) -> int | None:
        """First the runtime's pid, then its exit code. None if the fork server itself has died."""
        with suppress(OSError, ValueError):
            return int(self._control.recv(64))
        return None

    def end(self) -> int:
        self.process.kill()
        return self.process.wait()

    def close(self) -> None:
        self.end()
        self._control.close()

    def _follow_output(self) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self._printed, selectors.EVENT_READ)
            while selector.select() and self.read_output():
                pass
        with self._reading:
            self._printed.close()


class RuntimeProcess:
    """One runtime: sends it calls in order, and relays its messages and its exit."""

    def __init__(
        self,
        server: ForkServer,
        config: RuntimeConfig,
        output: OutputBuffer,
        buffer: StatusBuffer,
        snapshots: SnapshotFiles,
    ) -> None:
        """The buffer gets the runtime's messages, and last of all its exit."""
        self.pid: int | None = None
        self.is_emulated = config.emulated
        self._server = server
        self._output = output
        self._post = buffer.post
        self._next_call = self._replies = 0
        self._raised: Raised | None = None
        self._ended = self._is_exiting = False
        self._turn = threading.Condition()
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours.detach())
        watched, self._alive_pipe = os.pipe()
        self._inquiries, answers = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._inquiries.settimeout(_INQUIRY_S)
        own = [theirs.fileno(), watched, answers.fileno()]
        server.fork(config, [*own, *buffer.slot.descriptors, *snapshots.descriptors])
        theirs.close()
        answers.close()
        os.close(watched)
        self._life = in_background(self._live)

    def send(self, call: Call) -> None:
        """Waits for the calls before it, since Ray delivers them in any order."""
        with self._turn:
            self._turn.wait_for(lambda: self._next_call == call.number or self._ended)
            self._next_call += 1  # First, since the runtime may run the call before `send` returns.
            with suppress(OSError):  # The runtime has gone, and its exit will say why.
                self._channel.send(tuple(call))
            self._turn.notify_all()

    def has_died(self) -> bool:
        """The kernel knows it a while before the buffer does."""
        return self.pid is not None and is_dead(self.pid)

    def inquire(self) -> Inside:
        """An answer that comes too late for an earlier question is passed over."""
        question = os.urandom(8)
        with suppress(OSError):
            self._inquiries.send(question)
            while answer := self._inquiries.recv(_PIPE_BYTES):
                if answer.startswith(question):
                    inside: Inside = pickle.loads(answer[len(question) :])
                    return inside
        return Inside()

    def terminate(self, wait_s: float) -> Raised | bool:
        """Sends SIGTERM. Gives what its script has raised, or else whether that has ended in time."""
        if self.pid is not None and not self._ended:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)
        deadline = time.monotonic() + wait_s
        while not (is_over := self._ended or self._replies == self._next_call) and time.monotonic() < deadline:
            time.sleep(_POLL_S)
        return self._raised or is_over

    def exit(self, wait_s: float) -> bool:
        with self._turn, suppress(OSError):
            if not self._ended and not self._is_exiting:
                self._is_exiting = True
                self._channel.send(EXIT)
        self._life.join(wait_s)
        return not self._life.is_alive()

    def stop(self) -> None:
        if self.pid is None:
            self._server.end()
        elif self._life.is_alive():
            self._kill()
        self._life.join()

    def _live(self) -> None:
        kills_before, code = out_of_memory_kills(), None
        self.pid = self._server.answer()
        if self.pid is not None:
            self._post(Started(self.pid))
        relay = in_background(self._relay_messages)
        if self.pid is not None:
            code = self._server.answer()
            self._kill()
        if code is None:
            code = self._server.end()
        os.close(self._alive_pipe)
        self._inquiries.close()
        relay.join(_LAST_MESSAGES_S)
        # A process that has escaped the kill may still hold the other end.
        self._channel.hang_up()
        relay.join()
        with self._turn:
            self._ended = True
            self._channel.close()
            self._turn.notify_all()
        self._server.read_output()
        self._output.end_line()
        out_of_memory = code == -signal.SIGKILL and bool(out_of_memory_kills() - kills_before)
        self._post(Exited(code, self._output.output_tail(), out_of_memory))

    def _kill(self) -> None:
        """Its process group, and any child that has left the group."""
        assert self.pid is not None
        family = []
        with suppress(psutil.Error):
            family = [runtime := psutil.Process(self.pid), *runtime.children(recursive=True)]
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        for process in family:
            with suppress(psutil.Error):
                process.kill()

    def _relay_messages(self) -> None:
        while message := self._channel.receive():
            if isinstance(message, tuple):
                self._server.read_output()
                # A call that was queued behind this one is running by now, and may be in the middle of a line.
                self._output.end_line(may_go_on=lambda: self._next_call > self._replies + 1)
                self._raised = next((part for part in message if isinstance(part, Raised)), None)
                self._replies += 1
            self._post(message)
            del message  # It may be a large result.
