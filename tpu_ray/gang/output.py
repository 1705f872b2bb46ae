"""One log from all hosts, with identical lines folded. It has a thread of its own, since a terminal may block."""

import logging
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable

from tpu_ray.gang.folding import fold
from tpu_ray.redaction import redact
from tpu_ray.text import plain

# Lines wait this long for the other hosts to print the same.
_QUIET_S = 0.5
_LONGEST_WAIT_S = 2
_MOST_WAITING_CHARACTERS = 16 * 2**20
_MOST_WAITING_LINES = 400_000
_FLUSH_TIMEOUT_S = 20


def _lines(text: str) -> list[str]:
    # A progress bar redraws itself after each carriage return.
    return [plain(line.rstrip("\r").rpartition("\r")[2]) for line in redact(text).split("\n")[:-1]]


class HostOutput:
    def __init__(self, show: Callable[[list[tuple[list[int], str]]], None]) -> None:
        self._show = show
        self._changed = threading.Condition()
        self._waiting: deque[tuple[int, str]] = deque()
        self._characters = self._line_count = 0
        self._dropped: Counter[int] = Counter()
        self._showing = self._hurry = self._closed = False
        threading.Thread(target=self._run, name="tpu-ray-output", daemon=True).start()

    def add(self, rank: int, text: str) -> None:
        with self._changed:
            self._waiting.append((rank, text))
            self._characters += len(text)
            self._line_count += text.count("\n")
            while len(self._waiting) > 1 and (
                self._characters > _MOST_WAITING_CHARACTERS or self._line_count > _MOST_WAITING_LINES
            ):
                oldest_rank, oldest = self._waiting.popleft()
                self._characters -= len(oldest)
                self._line_count -= oldest.count("\n")
                self._dropped[oldest_rank] += oldest.count("\n")
            self._changed.notify_all()

    def flush(self) -> None:
        with self._changed:
            if self._waiting or self._showing:
                self._hurry = bool(self._waiting)
                self._changed.notify_all()
                self._changed.wait_for(lambda: not (self._hurry or self._showing), _FLUSH_TIMEOUT_S)

    def close(self) -> None:
        self.flush()
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _run(self) -> None:
        while printed := self._take():
            try:
                self._show(list(fold({rank: _lines("".join(texts)) for rank, texts in printed.items()})))
            except Exception as error:  # Such as a closed pipe. Later calls would wait for this thread in vain.
                logging.getLogger("tpu_ray").debug("Output could not be shown: %s", error)

    def _take(self) -> dict[int, list[str]]:
        with self._changed:
            self._showing = False
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._waiting or self._closed)
            deadline = time.monotonic() + _LONGEST_WAIT_S
            while not (self._hurry or self._closed) and time.monotonic() < deadline and self._changed.wait(_QUIET_S):
                pass
            printed = defaultdict(list)
            for rank, lost in self._dropped.items():
                printed[rank].append(f"[{lost} lines dropped: the output came faster than it can be shown]\n")
            for rank, text in self._waiting:
                printed[rank].append(text)
            self._waiting.clear()
            self._dropped.clear()
            self._characters = self._line_count = 0
            self._showing, self._hurry = bool(printed), False
            return printed
