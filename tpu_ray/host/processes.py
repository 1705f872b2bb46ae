"""The actor's side of its fork server and runtime. All of it runs on the actor's event loop."""

import asyncio
import json
import os
import pickle
import signal
import socket
import subprocess
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import cloudpickle
import psutil

import tpu_ray
from tpu_ray.diagnosis.evidence import Exited
from tpu_ray.frameworks.protocol import Launch
from tpu_ray.host.output import OutputBuffer
from tpu_ray.host.probes.memory import out_of_memory_kills
from tpu_ray.runtime.messages import LENGTH, Call, Started, frame

_BOOT = Path(tpu_ray.__file__).parent / "runtime" / "boot.py"
_BORROWED = {module.__name__: str(Path(module.__file__ or "").parents[1]) for module in (tpu_ray, cloudpickle)}
_PIPE_BYTES = 2**16
_LAST_MESSAGES_S = 0.5


class ForkServer:
    def __init__(self, python: str, env: dict[str, str], output: OutputBuffer, on_output: Callable[[], None]) -> None:
        self._control, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._control.setblocking(False)
        self._printed, printing = os.pipe()
        os.set_blocking(self._printed, False)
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
        asyncio.get_running_loop().add_reader(self._printed, self.read_output)

    def read_output(self) -> None:
        with suppress(BlockingIOError):
            if chunk := os.read(self._printed, _PIPE_BYTES):
                self._output.add(chunk)
                self._on_output()
            else:
                asyncio.get_running_loop().remove_reader(self._printed)

    def fork(self, launch: Launch, descriptors: list[int]) -> None:
        with suppress(OSError):  # If it has died, `answer` says so.
            socket.send_fds(self._control, [pickle.dumps(launch)], descriptors)

    async def answer(self) -> int | None:
        """First the runtime's pid, then its exit code. None if the fork server itself has died."""
        with suppress(OSError, ValueError):
            return int(await asyncio.get_running_loop().sock_recv(self._control, 64))
        return None

    def end(self) -> int:
        self.process.kill()
        return self.process.wait()

    def close(self) -> None:
        self.end()
        asyncio.get_running_loop().remove_reader(self._printed)
        os.close(self._printed)
        self._control.close()


class RuntimeProcess:
    def __init__(self, server: ForkServer, launch: Launch, output: OutputBuffer, post: Callable[[Any], None]) -> None:
        self.pid: int | None = None
        self._server = server
        self._output = output
        self._post = post
        self._calls: dict[int, Call] = {}
        self._next_call = 0
        self._call_arrived = asyncio.Event()
        self._channel, theirs = socket.socketpair()
        watched, self._lifeline = os.pipe()
        server.fork(launch, [theirs.fileno(), watched])
        theirs.close()
        os.close(watched)
        self._life = asyncio.create_task(self._live())

    def send(self, call: Call) -> None:
        self._calls[call.number] = call
        self._call_arrived.set()

    async def stop(self) -> None:
        if self.pid is None:
            self._server.end()
        elif not self._life.done():
            self._kill()
        await asyncio.shield(self._life)

    async def _live(self) -> None:
        kills_before = out_of_memory_kills()
        reader, writer = await asyncio.open_unix_connection(sock=self._channel, limit=2**22)
        relays = [asyncio.create_task(self._relay_messages(reader)), asyncio.create_task(self._relay_calls(writer))]
        self.pid = await self._server.answer()
        code = None
        if self.pid is not None:
            self._post(Started(self.pid))
            code = await self._server.answer()
            self._kill()
        if code is None:
            code = self._server.end()
        os.close(self._lifeline)
        await asyncio.wait(relays[:1], timeout=_LAST_MESSAGES_S)
        for relay in relays:
            relay.cancel()
        writer.close()
        self._server.read_output()
        self._output.end_line()
        out_of_memory = code == -signal.SIGKILL and out_of_memory_kills() > kills_before
        self._post(Exited(code, self._output.last_words(), out_of_memory))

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

    async def _relay_calls(self, writer: asyncio.StreamWriter) -> None:
        """In the order of their numbers: Ray delivers calls to an async actor in any order."""
        with suppress(ConnectionError):
            while await self._call_arrived.wait():
                self._call_arrived.clear()
                while self._next_call in self._calls:
                    data = memoryview(frame(self._calls.pop(self._next_call)))
                    self._next_call += 1
                    for start in range(0, len(data), 2**20):
                        writer.write(data[start : start + 2**20])
                        await writer.drain()
                    del data

    async def _relay_messages(self, reader: asyncio.StreamReader) -> None:
        with suppress(asyncio.IncompleteReadError, ConnectionError):
            while header := await reader.readexactly(LENGTH.size):
                self._post(pickle.loads(await reader.readexactly(*LENGTH.unpack(header))))
