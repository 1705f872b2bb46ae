"""Reads a runtime's state and stack from outside."""

import json
import linecache
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from tpu_ray.core.messages import Stack
from tpu_ray.runtime.main import STACK_FILE, STACK_SIGNAL

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_DUMP_TIMEOUT_S = 1.5
_QUIET_S = 0.05

Frame = tuple[str, int, str]


def is_stopped(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    except psutil.Error:
        return False


def is_dead(pid: int) -> bool:
    """Also while SIGKILL is pending: on a busy host, a process waits for its turn even to die."""
    try:
        if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
            return True
    except psutil.NoSuchProcess:
        return True
    try:
        pending = re.findall(r"^ShdPnd:\s*(\w+)", Path(f"/proc/{pid}/status").read_text(), re.MULTILINE)
    except OSError:
        return not psutil.pid_exists(pid)
    return any(int(mask, 16) >> (signal.SIGKILL - 1) & 1 for mask in pending)


def read_stack(pid: int, folder: Path) -> Stack:
    stopped, on_lock, frames = is_stopped(pid), False, []
    with suppress(OSError):
        on_lock = "futex" in Path(f"/proc/{pid}/wchan").read_text()
        if not stopped and _handles_stack_signal(pid):
            frames = _ask_runtime(pid, folder / STACK_FILE)
    frames = frames or _ask_py_spy(pid)
    linecache.checkcache()
    source_line = linecache.getline(*frames[-1][:2]).strip() if frames else ""
    # Without the host's own folder, equal stacks compare equal. The frames that carry a call say nothing.
    shown = (f"{file.removeprefix(f'{folder}/code/')}:{line} in {name}" for file, line, name in frames)
    theirs = tuple(frame for frame in shown if "/tpu_ray/runtime/" not in frame and "<frozen " not in frame)
    return Stack(theirs, source_line, stopped, on_lock)


def _handles_stack_signal(pid: int) -> bool:
    """The signal would kill a process that is still starting."""
    caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())
    return bool(caught and int(caught[1], 16) >> (STACK_SIGNAL - 1) & 1)


def _ask_runtime(pid: int, file: Path) -> list[Frame]:
    os.truncate(file, 0)
    os.kill(pid, STACK_SIGNAL)
    deadline, dump = time.monotonic() + _DUMP_TIMEOUT_S, ""
    while time.monotonic() < deadline:
        time.sleep(_QUIET_S)
        before, dump = dump, file.read_text(errors="replace")
        if dump and dump == before:
            break
    threads = [
        [(name, int(line), function) for name, line, function in reversed(_FRAME.findall(thread))]
        for thread in dump.rstrip().split("\n\n")
    ]
    return _busy_loader(threads) or threads[-1]


def _busy_loader(threads: list[list[Frame]]) -> list[Frame]:
    """During a stall, a healthy loader has filled its queue and is idle. So a busy one is what the host waits for."""
    for frames in threads:
        for depth, (file, _, function) in enumerate(frames):
            if function == "_load" and file.endswith("tpu_ray/training/loader.py"):
                return frames[depth:]
    return []


def _ask_py_spy(pid: int) -> list[Frame]:
    """For a process that can't run its handler. It comes with Ray, but may have no right to attach."""
    program = shutil.which("py-spy", path=os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)]))
    with suppress(OSError, ValueError, LookupError, subprocess.SubprocessError):
        command = [program or "py-spy", "dump", "--nonblocking", "--json", "--pid", str(pid)]
        threads = json.loads(subprocess.run(command, capture_output=True, check=True, timeout=_DUMP_TIMEOUT_S).stdout)
        threads.sort(key=lambda thread: thread["thread_name"] == "MainThread")
        stacks = [[(own["filename"], own["line"], own["name"]) for own in thread["frames"][::-1]] for thread in threads]
        return _busy_loader(stacks) or stacks[-1]
    return []
