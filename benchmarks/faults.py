"""Strikes a run on an emulated pod from outside, at random moments and in the midst of a snapshot or a copy."""

import os
import random
import signal
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.jobs import Run, wait_for
from tpu_ray.emulator.pod import Pod
from tpu_ray.runtime.snapshot_file import SnapshotFile
from tpu_ray.tracking.outcome import DIAGNOSED

HOSTS_PER_SLICE = 2
SIGNALS = {"kill": signal.SIGKILL, "stop": signal.SIGSTOP, "sigterm": signal.SIGTERM}
_AIMING_S = 15


def snapshot_files(pid: int) -> list[Path]:
    """Those that the process has open, in the order in which an actor makes them."""
    found = []
    with suppress(OSError):
        for link in sorted(Path(f"/proc/{pid}/fd").iterdir(), key=lambda link: int(link.name)):
            with suppress(OSError):
                found += [link] * ("memfd:tpu-ray-snapshot" in os.readlink(link))
    return found


def actor_of(runtime: psutil.Process) -> psutil.Process:
    return runtime.parents()[1]


def _is_being_written(path: Path) -> bool:
    with path.open("rb") as opened:
        file = SnapshotFile(opened.fileno())
        return file.num_bytes > 0 and not file.key()


def _not_being_written(paths: list[Path]) -> list[Path]:
    """One that an earlier fault has left torn would look as if it were."""
    return [path for path in paths if not _is_being_written(path)]


class Faults:
    """Counts what it has struck with, and at which moments."""

    def __init__(self, run: Run, pod: Pod, rng: random.Random) -> None:
        self.kinds: Counter[str] = Counter()
        self.moments: Counter[str] = Counter()
        self._run, self._pod, self._rng = run, pod, rng

    def runtimes(self, since: float = 0) -> list[psutil.Process]:
        return list(self._run.runtimes(since).values())

    def strike(self, kind: str) -> None:
        """Returns when there are new runtimes. A process that has just gone by itself is not struck."""
        if self._run.process.poll() is not None:
            raise SystemExit(f"The run has ended: {self._run.summary(DIAGNOSED)['diagnosis']}")
        with suppress(psutil.NoSuchProcess, FileNotFoundError, IndexError):
            runtime = self._rng.choice(self.runtimes())
            if kind == "snapshot":
                self._in_a_snapshot(runtime)
            elif kind == "copy":
                self._strike("actor", runtime)
                self._in_a_copy()
            else:
                self._strike(kind, runtime)

    def _in_a_snapshot(self, runtime: psutil.Process) -> None:
        files = _not_being_written(snapshot_files(actor_of(runtime).pid)[:-1])

        def is_caught() -> bool:
            if any(map(_is_being_written, files)):
                runtime.suspend()
                if any(map(_is_being_written, files)):
                    return True
                runtime.resume()
            return False

        if self._soon(is_caught):
            self._strike("kill", runtime, "snapshot")

    def _in_a_copy(self) -> None:
        def is_fetching() -> bool:
            return any(map(_is_being_written, fetched))

        self._soon(lambda: len(self.runtimes()) == 2 * HOSTS_PER_SLICE or self._is_training())
        runtimes = self.runtimes()
        fetched = _not_being_written([snapshot_files(actor_of(runtime).pid)[-1] for runtime in runtimes])
        if self._soon(lambda: is_fetching() or self._is_training()) and is_fetching():
            self._strike(self._rng.choice(["actor", "kill"]), self._rng.choice(runtimes), "copy")

    def _strike(self, kind: str, runtime: psutil.Process, moment: str | None = None) -> None:
        moment, struck_at, actor = moment or self._moment(), time.time(), actor_of(runtime)
        if kind in SIGNALS:
            runtime.send_signal(SIGNALS[kind])
        elif kind == "actor":
            actor.kill()
        else:
            variables = actor.environ()
            name, worker = variables["TPU_NAME"], int(variables["TPU_WORKER_ID"])
            if kind == "drain":
                next(parent for parent in actor.parents() if parent.name() == "raylet").parent().terminate()
                runtime.wait(120)
            self._pod.replace_host(int(name[-1]) * HOSTS_PER_SLICE + worker)
        self.kinds[kind] += 1
        self.moments[moment] += 1
        process = self._run.process
        wait_for(lambda: len(self.runtimes(struck_at)) >= HOSTS_PER_SLICE or process.poll() is not None)
        causes = [event["diagnosis"] for event in self._run.events.named("restart") if event["time"] > struck_at]
        named = "; ".join(f"{cause['cause']} on {cause['hosts']}" for cause in causes)
        print(f"{self.kinds.total()}: {kind} during {moment}: {named or 'no restart was needed'}", flush=True)

    def _is_training(self) -> bool:
        events = self._run.events
        return events.named("step")[-1]["time"] > events.named("runtime_started")[-1]["time"]

    def _moment(self) -> str:
        sizes = [2, *(event["num_slices"] for event in self._run.events.named("resized"))]
        if self._is_training():
            return "training"
        return "recovery" if -(-len(self.runtimes()) // HOSTS_PER_SLICE) == sizes[-1] else "resize"

    @staticmethod
    def _soon(condition: Callable[[], bool]) -> bool:
        """A snapshot is written in milliseconds, so it asks more often than that."""
        deadline = time.monotonic() + _AIMING_S
        while not (met := condition()) and time.monotonic() < deadline:
            time.sleep(0.0005)
        return met
