"""One step at a time. The end of an SSH connection does not end its step, so an earlier one may still be at work."""

from __future__ import annotations

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from . import processes
from .home import FOLDER, ROOT, StepError

_LOCK = ROOT / "lock"
_PATIENCE_S = 60


def _is_step(pid: str) -> bool:
    """The recorded id may have gone to another program since."""
    with suppress(OSError):
        if pid.isdigit() and FOLDER.encode() in Path("/proc", pid, "cmdline").read_bytes():
            return any(os.path.realpath(fd) == os.path.realpath(_LOCK) for fd in Path("/proc", pid, "fd").iterdir())
    return False


@contextmanager
def locked(end_holder: bool) -> Iterator[None]:
    deadline = time.monotonic() + _PATIENCE_S
    while True:
        # Each time, since the holder may be a `down`.
        ROOT.mkdir(mode=0o700, exist_ok=True)
        with open(_LOCK, "a+") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                lock.seek(0)
                holder = lock.read()
            else:
                lock.truncate(0)
                lock.write(str(os.getpid()))
                lock.flush()
                yield
                return
        if time.monotonic() > deadline:
            fix = "Run this again when it has finished. If it hangs, `tpu-ray down` ends it, and Ray too."
            raise StepError("a step of another `up` is still at work", fix, f"process {holder}", "host_stalled")
        if end_holder and holder != str(os.getpid()) and _is_step(holder):
            processes.end_tree(int(holder))
        time.sleep(0.1)
