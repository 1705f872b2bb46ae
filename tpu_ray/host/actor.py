"""The Ray actor on each host. It runs none of the user's code, so it always answers."""

import asyncio
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from tpu_ray import redaction
from tpu_ray.diagnosis.evidence import Exited, Phase, Progress, Stack
from tpu_ray.frameworks.protocol import Launch
from tpu_ray.host.news import News
from tpu_ray.host.output import OutputBuffer
from tpu_ray.host.probes.network import Listeners
from tpu_ray.host.probes.notice import preemption_notice
from tpu_ray.host.probes.stack import is_stopped, read_stack
from tpu_ray.host.processes import ForkServer, RuntimeProcess
from tpu_ray.runtime.messages import Notice, Reply, Reported

T = TypeVar("T")

_HEARTBEAT_S = 1
_GATHER_S = 0.1
_NOTICE_POLL_S = 1
_MOST_REPORTS = 50_000
_MOST_LOGGED = 2**16
# Outlives the actor, however it dies, and then removes its folder.
_CLEANER = 'exec 3<&0; (read _ <&3; sleep 1; rm -rf -- "$1") >/dev/null 2>&1 &'


class HostActor:
    def __init__(self, title: str, python: str | None, env: Mapping[str, str]) -> None:
        self._title = title
        self._python = python or sys.executable
        self._env = env
        redaction.remember_env(env)
        self._folder = Path(tempfile.mkdtemp(prefix="tpu-ray-", dir=env.get("TMPDIR")))
        watched, self._cleaner_lifeline = os.pipe()
        subprocess.run(["/bin/sh", "-c", _CLEANER, "sh", self._folder], stdin=watched, start_new_session=True)
        os.close(watched)
        self._server: ForkServer | None = None
        self._runtime: RuntimeProcess | None = None
        self._listeners: Listeners | None = None
        self._notice_watch: asyncio.Task[None] | None = None
        self._output = OutputBuffer()
        self._generation = 0
        self._news_number = 0
        self._messages: list[Any] = []
        self._progress = Progress()
        self._unanswered: dict[int, asyncio.Event] = {}
        self._has_news = asyncio.Event()
        self._urgent = asyncio.Event()
        self._running = False

    def __repr__(self) -> str:
        return self._title

    async def probe(self, function: Callable[..., T], *args: Any, **kwargs: Any) -> T:
        """Runs one of our own probes on this host."""
        return await asyncio.to_thread(function, *args, **kwargs)

    async def listen(self, address: str, ports: list[int]) -> list[int]:
        """Answers on these ports, and no longer on those given before. Returns the ones that are taken."""
        if self._listeners:
            self._listeners.close()
        self._listeners = Listeners(address, ports) if ports else None
        return self._listeners.taken if self._listeners else []

    async def start(self, generation: int, launch: Launch, stale_variables: list[str]) -> None:
        """Returns at once; calls queue up until the runtime is there."""
        await self._end_runtime()
        if self._server and self._server.process.poll() is not None:
            self._server.close()
            self._server = None
        if self._server is None:
            inherited = {name: value for name, value in os.environ.items() if name not in stale_variables}
            env = {**inherited, "PYTHONUNBUFFERED": "1", **self._env, "TMPDIR": str(self._folder)}
            self._server = ForkServer(os.path.expanduser(self._python), env, self._output, self._has_news.set)
        self._generation, self._news_number = generation, 0
        self._messages, self._progress = [], Progress(phase=Phase.IMPORTING)
        self._runtime = RuntimeProcess(self._server, launch, self._output, self._post)
        self._running = True
        self._notice_watch = self._notice_watch or asyncio.create_task(self._watch_for_notice())

    async def call(self, request: bytes, *parcels: bytes) -> bytes:
        """Takes and gives pickles, since Ray passes bytes on at a fraction of an object's cost.

        Parcels that are large or this host's own come as arguments, which Ray fetches from its object store.
        """
        generation, call = pickle.loads(request)
        call.parcels.extend(parcels)
        if generation == self._generation and self._runtime and self._running:
            answered = self._unanswered[call.number] = asyncio.Event()
            self._runtime.send(call)
            await answered.wait()
        return self._news(generation)

    async def poll(self, generation: int, round_s: float) -> bytes:
        """Answers with or without news, which makes it the heartbeat. Only what is urgent comes before `round_s`."""
        with suppress(TimeoutError):
            await asyncio.wait_for(self._has_news.wait(), max(_HEARTBEAT_S, round_s))
            await asyncio.wait_for(self._urgent.wait(), max(_GATHER_S, round_s))
        return self._news(generation)

    async def inspect(self) -> tuple[Progress, Stack]:
        if not (self._running and self._runtime and self._server):
            return self._progress, Stack()
        stack = await asyncio.to_thread(read_stack, self._runtime.pid or self._server.process.pid, self._folder)
        return self._progress, stack

    async def stop(self) -> str:
        """Returns the runtime's last output."""
        self._generation = 0
        await self._end_runtime()
        return self._take_output()

    async def close(self) -> None:
        await self._end_runtime()
        if self._server:
            self._server.end()
        await asyncio.to_thread(shutil.rmtree, self._folder, ignore_errors=True)

    async def _end_runtime(self) -> None:
        if self._runtime:
            await self._runtime.stop()

    def _post(self, message: Any) -> None:
        if isinstance(message, Progress):
            self._progress = message
            return
        if isinstance(message, Reported) and len(self._messages) > _MOST_REPORTS:
            return
        self._messages.append(message)
        if isinstance(message, Reply):
            assert self._server is not None
            self._server.read_output()
            self._output.end_line()
            self._unanswered.pop(message.number).set()
            return
        self._has_news.set()
        if isinstance(message, Exited | Notice):
            self._urgent.set()
        if isinstance(message, Exited):
            self._running = False
            while self._unanswered:
                self._unanswered.popitem()[1].set()

    def _take_output(self) -> str:
        if output := self._output.take_lines():
            print(redaction.redact(output)[-_MOST_LOGGED:], end="", flush=True)
        return output

    def _news(self, generation: int) -> bytes:
        """Empty, if the request was meant for an earlier runtime."""
        if generation != self._generation:
            return b""
        self._has_news.clear()
        self._urgent.clear()
        self._news_number += 1
        messages, self._messages = self._messages, []
        pid = self._runtime.pid if not messages and self._running and self._runtime else None
        stopped = bool(pid and is_stopped(pid))
        return pickle.dumps(News(self._news_number, messages, self._take_output(), self._progress, stopped))

    async def _watch_for_notice(self) -> None:
        while True:
            if reason := await asyncio.to_thread(preemption_notice):
                self._post(Notice(reason, takes_host=True))
            await asyncio.sleep(_NOTICE_POLL_S)
