"""Writes that must not hold up their caller, since a terminal can be paused and a mount can hang."""

import os
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_MAX_BACKLOG = 200_000


class WriteQueue:
    """Does writes in order: at once, or while `in_background` on a thread of its own."""

    def __init__(self, name: str) -> None:
        self.dropped = 0
        """Writes that found the queue full."""
        self._name = name
        self._changed = threading.Condition()  # Its lock is reentrant, so a signal handler may write.
        self._waiting: deque[Callable[[], object]] = deque()
        self._queued = self._done = 0
        self._open = False
        self._pid = os.getpid()

    @property
    def backlog(self) -> int:
        return self._queued - self._done

    def put(self, write: Callable[[], object], wait_s: float = 0) -> None:
        """`wait_s` keeps the order with what the caller does next, unless earlier writes are already stuck."""
        if os.getpid() != self._pid or not self._enqueue(write):  # A forked child has no thread.
            write()
        elif wait_s and self.backlog == 1:
            self.drain(wait_s)

    def drain(self, timeout_s: float | None = None) -> None:
        """Waits for all that has been put so far."""
        with self._changed:
            queued = self._queued
            self._changed.wait_for(lambda: self._done >= queued, timeout_s)

    @contextmanager
    def in_background(self) -> Iterator[None]:
        """Waits at its end until all is written."""
        self._open = True
        thread = threading.Thread(target=self._run, name=self._name, daemon=True)
        thread.start()
        try:
            yield
        finally:
            with self._changed:
                self._changed.wait_for(lambda: not self.backlog)
                self._open = False
                self._changed.notify_all()
            thread.join()

    def _enqueue(self, write: Callable[[], object]) -> bool:
        with self._changed:
            if self.backlog >= _MAX_BACKLOG:
                self.dropped += 1
            elif self._open:
                self._waiting.append(write)
                self._queued += 1
                self._changed.notify_all()
            return self._open

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or not self._open)
                if not self._waiting:
                    return
                write = self._waiting.popleft()
            try:
                write()
            except Exception:  # The writes after it must still be done.
                traceback.print_exc()
            finally:
                with self._changed:
                    self._done += 1
                    self._changed.notify_all()
