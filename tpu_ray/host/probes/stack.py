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
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

import psutil

from tpu_ray.core.messages import Stack, Thread
from tpu_ray.core.signals import catches
from tpu_ray.core.tracebacks import is_the_users_file
from tpu_ray.runtime.stacks import STACK_FILE, STACK_SIGNAL, request_pipe

_FRAME = re.compile(r'^  File "(.*)", line (\d+) in (.*)$', re.MULTILINE)
_DUMP_TIMEOUT_S = 1.5
_QUIET_S = 0.05
_GIL_S = 0.3
_CHILDREN_S = 2
_OURS = str(Path(__file__).parents[2])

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


def read_stack(pid: int, folder: Path, *, emulated: bool = False) -> Stack:
    stopped, on_lock, threads = is_stopped(pid), False, []
    with suppress(OSError):
        on_lock = "futex" in Path(f"/proc/{pid}/wchan").read_text()
        threads = [] if stopped else _ask_process(pid, folder)
    threads = threads if any(threads) else _ask_py_spy(pid)
    frames = _busy_loader(threads) or (threads[-1] if threads else [])
    linecache.checkcache()
    family = []
    with suppress(psutil.Error):
        family = [runtime := psutil.Process(pid), *runtime.children(recursive=True)]
    children = tuple(
        dict.fromkeys(Thread(_shown(own, folder), _source_line(own)) for own in _threads_of(family[1:], folder))
    )
    cpu_s = sum(_cpu_s(process, emulated) for process in family)
    return Stack(_shown(frames, folder), _source_line(frames), stopped, on_lock, children, cpu_s)


def _source_line(frames: list[Frame]) -> str:
    return linecache.getline(*frames[-1][:2]).strip() if frames else ""


def _shown(frames: list[Frame], folder: Path) -> tuple[str, ...]:
    """Without the host's own folder, equal stacks compare equal. The frames that carry a call say nothing."""
    own = re.compile(rf"^{re.escape(str(folder))}/code/|^.*/tpu-ray/exec/[\w-]+/")
    shown = (f"{own.sub('', file)}:{line} in {name}" for file, line, name in frames)
    return tuple(frame for frame in shown if "/tpu_ray/runtime/" not in frame and "<frozen " not in frame)


def _threads_of(children: list[psutil.Process], folder: Path) -> Iterator[list[Frame]]:
    """Those that run the user's code. A forked child also has its parent's frames, up to the fork."""
    deadline = time.monotonic() + _CHILDREN_S
    for child in takewhile(lambda _: time.monotonic() < deadline, children):
        with suppress(OSError, psutil.Error):
            threads = [] if is_stopped(child.pid) else _ask_process(child.pid, folder)
            if not threads and "--multiprocessing-fork" in child.cmdline():
                threads = _ask_py_spy(child.pid)
            for frames in threads:
                start = max((at for at, frame in enumerate(frames) if frame[2] == "_bootstrap"), default=0)
                if any(is_the_users_file(file) and not file.startswith(_OURS) for file, _, _ in frames[start:]):
                    yield frames[start:]


def _cpu_s(process: psutil.Process, emulated: bool) -> float:
    """An emulated device works on XLA's threads. On a TPU those may poll, so threads with a name don't count."""
    with suppress(OSError, psutil.Error):
        threads = [] if emulated else process.threads()
        total = sum(process.cpu_times()[:2])  # Only this has the time of threads that have ended.
        comm = Path(f"/proc/{process.pid}/comm").read_bytes()
        for thread in threads:
            with suppress(OSError):  # It has just ended.
                if Path(f"/proc/{process.pid}/task/{thread.id}/comm").read_bytes() != comm:
                    total -= thread.user_time + thread.system_time
        return float(total)
    return 0


def _ask_process(pid: int, folder: Path) -> list[list[Frame]]:
    """Each thread's frames, the main thread last."""
    file, dump = folder / STACK_FILE, ""
    os.truncate(file, 0)
    with suppress(OSError), open(os.open(request_pipe(folder, pid), os.O_WRONLY | os.O_NONBLOCK), "wb", 0) as pipe:
        pipe.write(b"?")
        dump = _await_dump(file, _GIL_S)
    if not dump:
        if not catches(pid, STACK_SIGNAL):  # It would kill a process that is still starting.
            return []
        os.kill(pid, STACK_SIGNAL)
        dump = _await_dump(file, _DUMP_TIMEOUT_S)
    return [
        [(name, int(line), function) for name, line, function in reversed(_FRAME.findall(thread))]
        for thread in dump.rstrip().split("\n\n")
    ]


def _await_dump(file: Path, timeout_s: float) -> str:
    deadline, dump = time.monotonic() + timeout_s, ""
    while time.monotonic() < deadline:
        time.sleep(_QUIET_S)
        before, dump = dump, file.read_text(errors="replace")
        if dump and dump == before:
            break
    return dump


def _busy_loader(threads: list[list[Frame]]) -> list[Frame]:
    """During a stall, a healthy loader has filled its queue and is idle. So a busy one is what the host waits for."""
    for frames in threads:
        for depth, (file, _, function) in enumerate(frames):
            if function == "_load" and file.endswith("tpu_ray/training/loader.py"):
                return frames[depth:]
    return []


def _ask_py_spy(pid: int) -> list[list[Frame]]:
    """For a process that can't run its handler. It comes with Ray, but may have no right to attach."""
    program = shutil.which("py-spy", path=os.pathsep.join([*os.get_exec_path(), os.path.dirname(sys.executable)]))
    with suppress(OSError, ValueError, LookupError, subprocess.SubprocessError):
        command = [program or "py-spy", "dump", "--nonblocking", "--json", "--pid", str(pid)]
        threads = json.loads(subprocess.run(command, capture_output=True, check=True, timeout=_DUMP_TIMEOUT_S).stdout)
        threads.sort(key=lambda thread: thread["thread_name"] == "MainThread")
        return [[(own["filename"], own["line"], own["name"]) for own in thread["frames"][::-1]] for thread in threads]
    return []
