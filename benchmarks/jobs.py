"""Starts the pipeline or its peer, and follows its events."""

import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import psutil

T = TypeVar("T")
_PATIENCE_S = 600
_HERE = Path(__file__).parent
CONFIG_DIR = f"--config-dir={_HERE / 'conf'}"


def wait_for(condition: Callable[[], T]) -> T:
    deadline = time.monotonic() + _PATIENCE_S
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"nothing happened for {_PATIENCE_S} s")
        time.sleep(0.05)
    return value


class Events:
    """Reads a growing file of JSON lines, each line once."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset = path, 0
        self._seen: defaultdict[str, list[dict[str, Any]]] = defaultdict(list)

    def named(self, name: str) -> list[dict[str, Any]]:
        if self._path.exists():
            with self._path.open("rb") as file:
                file.seek(self._offset)
                whole_lines = file.read().rpartition(b"\n")[0]
            self._offset += len(whole_lines) + bool(whole_lines)
            for event in map(json.loads, whole_lines.splitlines()):
                self._seen[event["event"]].append(event)
        return list(self._seen[name])


class Run:
    def __init__(self, folder: Path, module: str, *arguments: object) -> None:
        self.folder = folder
        self.events = Events(folder / "events.jsonl")
        self._log = folder.with_suffix(".log")
        self.started_at = time.time()
        with self._log.open("w") as log:
            command = [sys.executable, "-m", module, *map(str, arguments)]
            self.process = subprocess.Popen(command, cwd=folder.parent, stdout=log, stderr=log)

    def runtimes(self, since: float = 0) -> dict[int, psutil.Process]:
        """The newest of each rank, if it lives. The id of one that has ended may be another process's by now."""
        found = {}
        for rank, event in {event["rank"]: event for event in self.events.named("runtime_started")}.items():
            with suppress(psutil.NoSuchProcess):
                process = psutil.Process(event["pid"])
                is_ours = process.create_time() < event["time"] + 1 and psutil.Process() in process.parents()
                if is_ours and event["time"] > since and process.status() != psutil.STATUS_ZOMBIE:
                    found[rank] = process
        return found

    def finish(self, exit_code: int = 0) -> None:
        if self.process.wait(_PATIENCE_S) != exit_code:
            raise RuntimeError(f"The run failed:\n{self._log.read_text()[-4000:]}")

    def summary(self, exit_code: int = 0) -> dict[str, Any]:
        self.finish(exit_code)
        return json.loads((self.folder / "summary.json").read_text())


class Bench:
    """A scratch folder with caches of its own. Runs find the emulated pod as any child process does."""

    def __init__(self, scratch: Path, rounds: int = 1) -> None:
        self.scratch, self.rounds = scratch, rounds
        self.compile_cache = scratch / "tpu-ray" / "programs"
        self._folders = (scratch / f"run{number}" for number in count())
        os.environ.update(
            XDG_CACHE_HOME=str(scratch),
            MLFLOW_TRACKING_URI=f"sqlite:///{scratch}/mlflow.db",
            PYTHONPATH=str(_HERE.parent),
            # Its controller looks at the workers every two seconds unless told otherwise.
            RAY_TRAIN_HEALTH_CHECK_INTERVAL_S="0.1",
        )

    def pipeline(self, *overrides: str, slice_name: str = "v4-32") -> Run:
        folder = next(self._folders)
        own = (f"slice={slice_name}", "pipeline.stages=[preflight,init,memory,train]", f"hydra.run.dir={folder}")
        return Run(folder, "pipelines.run", *overrides, *own)

    def jax_trainer(self, steps: int, save_every: int) -> Run:
        folder = next(self._folders)
        return Run(folder, "benchmarks.jax_trainer", folder, steps, save_every)


def job_of(workload: str, **arguments: Any) -> list[str]:
    return [CONFIG_DIR, f"workload={workload}", *(f"workload.{name}={value}" for name, value in arguments.items())]
