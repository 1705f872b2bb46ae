"""Notices that the driver has gone, and from then on ends the uploader when it stops making progress."""

import os
import select
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_TICK_S = 0.2
_PARENT_POLL_S = 1


class ParentWatchdog:
    """The uploader's deadline, which runs once the driver has gone."""

    def __init__(self, driver_pid: int, timeout_s: float, heartbeat: Path) -> None:
        self.driver_gone = threading.Event()
        self.final_status: str | None = None  # the run's status, in case a full disk kept it out of the events
        self._driver_pid, self._timeout_s, self._heartbeat = driver_pid, timeout_s, heartbeat
        self._progress_at = time.monotonic()
        self._extra_s = 0.0
        threading.Thread(target=self._run, daemon=True).start()

    def progress(self) -> None:
        self._progress_at = time.monotonic()

    @contextmanager
    def allowance(self) -> Iterator[Callable[[float], None]]:
        """Gives a function that extends the deadline for one long piece of work."""

        def allow(seconds: float) -> None:
            self._extra_s = seconds

        try:
            yield allow
            self.progress()
        finally:
            self._extra_s = 0.0

    def _run(self) -> None:
        # A process that the driver forked keeps the pipe open, so the parent is watched too.
        while os.getppid() == self._driver_pid:
            if select.select([sys.stdin], [], [], _PARENT_POLL_S)[0]:
                self.final_status = os.read(sys.stdin.fileno(), 64).decode().strip() or None
                break
        # A driver that was killed has not given back the CPU share that it took away for the runtime's sake.
        with suppress(OSError):
            Path("/proc/self/autogroup").write_text("0")
        self.progress()
        self.driver_gone.set()
        while time.monotonic() - self._progress_at < self._timeout_s + self._extra_s:
            with suppress(OSError):
                os.utime(self._heartbeat)
            time.sleep(_TICK_S)
        os._exit(1)  # the main thread may be stuck in a request; everything it owes is on disk
