"""Collects what a runtime prints. It always reads, so that a flood can't block the runtime, and keeps the newest."""

import threading
import time
from collections import deque

_MOST_BYTES = 4 * 2**20
_LONGEST_LINE = 2**16
_LAST_WORDS_S = 5
_LAST_WORDS_BYTES = 8000


class OutputBuffer:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._unsent = bytearray()
        self._dropped_lines = 0
        self._recent: deque[tuple[float, bytes]] = deque(maxlen=200)

    def add(self, chunk: bytes) -> None:
        with self._lock:
            self._recent.append((time.monotonic(), chunk[-_LAST_WORDS_BYTES:]))
            self._unsent += chunk
            if len(self._unsent) > _MOST_BYTES:
                cut = self._unsent.find(b"\n", _MOST_BYTES // 2) + 1 or _MOST_BYTES // 2
                self._dropped_lines += self._unsent.count(b"\n", 0, cut) or 1
                del self._unsent[:cut]

    def end_line(self) -> None:
        with self._lock:
            if self._unsent and not self._unsent.endswith(b"\n"):
                self._unsent += b"\n"

    def take_lines(self) -> str:
        with self._lock:
            end = self._unsent.rfind(b"\n") + 1
            if len(self._unsent) - end > _LONGEST_LINE:
                self.end_line()
                end = len(self._unsent)
            text = self._unsent[:end].decode(errors="replace")
            del self._unsent[:end]
            if self._dropped_lines:
                text = f"[{self._dropped_lines} lines dropped: the output came faster than it can be shown]\n{text}"
                self._dropped_lines = 0
            return text

    def last_words(self) -> str:
        """Only what is recent: an error that the program survived earlier is not why it died."""
        with self._lock:
            since = time.monotonic() - _LAST_WORDS_S
            recent = b"".join(chunk for written, chunk in self._recent if written > since)
            self._recent.clear()
            return recent[-_LAST_WORDS_BYTES:].decode(errors="replace")
