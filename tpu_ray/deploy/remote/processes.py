"""Tells the Ray that `up` started from any other. `ray stop` would end them all."""

from __future__ import annotations

import os
import signal
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .home import ROOT, StepError

_MARK = "TPU_RAY_STARTED_BY_UP"
_STOP_TIMEOUT_S = 60


class Process(NamedTuple):
    """One entry of the host's process table."""

    parent: int
    name: str
    cluster: str | None
    """The id of our cluster, if this process belongs to one."""


def mark(cluster: str) -> dict[str, str]:
    return {_MARK: f"{ROOT}:{cluster}"}


def _processes() -> dict[int, Process]:
    found = {}
    prefix = os.fsencode(f"{_MARK}={ROOT}:")
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # It has just ended.
            name, _, rest = (folder / "stat").read_text(errors="replace").partition("(")[2].rpartition(")")
            state, parent = rest.split()[:2]
            variables = []
            with suppress(PermissionError):
                variables = (folder / "environ").read_bytes().split(b"\0")
            cluster = next((entry[len(prefix) :].decode() for entry in variables if entry.startswith(prefix)), None)
            if state != "Z":
                found[int(folder.name)] = Process(int(parent), name, cluster)
    return found


def _ours(processes: dict[int, Process]) -> set[int]:
    """With their descendants, since a Ray worker writes its title over its variables."""
    return _with_descendants({pid for pid, process in processes.items() if process.cluster}, processes)


def _with_descendants(pids: set[int], processes: dict[int, Process]) -> set[int]:
    while children := {pid for pid, process in processes.items() if process.parent in pids} - pids:
        pids = pids | children
    return pids


def _kill(pids: set[int]) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, signal.SIGKILL)


def end_tree(pid: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.kill(pid, signal.SIGSTOP)  # So that it starts nothing more.
    _kill(_with_descendants({pid}, _processes()))


def is_running(name: str, cluster: str | None) -> bool:
    return bool(cluster) and any((each.name, each.cluster) == (name, cluster) for each in _processes().values())


def foreign_raylets() -> list[int]:
    processes = _processes()
    return sorted({pid for pid, process in processes.items() if process.name == "raylet"} - _ours(processes))


def stop() -> bool:
    """Whether there was anything to stop."""
    deadline = time.monotonic() + _STOP_TIMEOUT_S
    left = first = _ours(_processes())
    while left:
        if time.monotonic() > deadline:
            raise StepError(f"Ray's processes {sorted(left)[:8]} do not end", "Reboot the host.", cause="host_stalled")
        _kill(left)
        time.sleep(0.05)
        processes = _processes()
        left = (left & processes.keys()) | _ours(processes)
    return bool(first)
