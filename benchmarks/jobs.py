"""Starts the pipeline, and follows its events."""

import json
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")
_PATIENCE_S = 600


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
        self._seen: list[dict[str, Any]] = []

    def named(self, name: str) -> list[dict[str, Any]]:
        if self._path.exists():
            with self._path.open("rb") as file:
                file.seek(self._offset)
                whole_lines = file.read().rpartition(b"\n")[0]
            self._offset += len(whole_lines) + bool(whole_lines)
            self._seen += map(json.loads, whole_lines.splitlines())
        return [event for event in self._seen if event["event"] == name]


class PipelineRun:
    def __init__(self, folder: Path, *overrides: str) -> None:
        self.folder = folder
        self.events = Events(folder / "events.jsonl")
        command = [sys.executable, "-m", "pipelines.run", *overrides, f"hydra.run.dir={folder}"]
        self.process = subprocess.Popen(command, cwd=folder.parent, stdout=subprocess.DEVNULL)

    def summary(self) -> dict[str, Any]:
        self.process.wait()
        return json.loads((self.folder / "summary.json").read_text())
