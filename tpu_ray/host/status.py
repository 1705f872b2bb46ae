"""What an actor has to tell the driver, and where that gathers until the driver asks."""

import pickle
import threading
import time
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any, NamedTuple

from tpu_ray.core.messages import Exited, Phase, PreemptionNotice, Progress, Reply, Reported
from tpu_ray.runtime.channel import ProgressSlot

_MAX_REPORTS = 50_000

_MAX_BYTES = 4 * 2**20
_MAX_LINE = 2**16
_TAIL_S = 5
_TAIL_BYTES = 8000


class HostStatus(NamedTuple):
    """Every answer to a call or a poll carries all that has happened since the last one."""

    number: int
    """Answers may overtake each other, and the driver puts them back in order."""
    messages: list[Any]
    output: str
    progress: Progress | None
    """None if it has not changed."""
    stopped: bool


class StatusBuffer:
    """The status of one runtime. Any thread may post to it."""

    def __init__(self) -> None:
        self.slot = ProgressSlot.create()
        self.exited: Exited | None = None
        self.has_update = threading.Event()
        self.urgent = threading.Event()
        self._lock = threading.RLock()
        self._messages: list[Any] = []
        self._number = 0
        self._taken_at = time.monotonic()
        self._unanswered: dict[int, SimpleQueue[None]] = {}
        self._progress = Progress(phase=Phase.IMPORTING)
        self._progress_taken: Progress | None = None

    def progress(self) -> Progress:
        with self._lock:
            if fields := self.slot.take():
                self._progress = Progress(**fields)
            return self._progress

    def close(self) -> None:
        with self._lock:
            self.slot.close()

    def expect_reply(self, number: int) -> SimpleQueue[None]:
        """The queue gets an item with the reply, or with the runtime's exit."""
        answered: SimpleQueue[None] = SimpleQueue()
        with self._lock:
            if self.exited:
                answered.put(None)
            self._unanswered[number] = answered
        return answered

    def post(self, message: Any) -> None:
        with self._lock:
            if isinstance(message, Reported) and len(self._messages) > _MAX_REPORTS:
                return
            self._messages.append(message)
            if isinstance(message, tuple):
                self._unanswered.pop(Reply(*message).number).put(None)
                return
            self.has_update.set()
            if isinstance(message, Exited | PreemptionNotice):
                self.urgent.set()
            if isinstance(message, Exited):
                self.exited = message
                while self._unanswered:
                    self._unanswered.popitem()[1].put(None)

    def wait_for_update(self, quiet_s: float) -> bool:
        """False once nothing has been taken for this long. While calls are answered, they are the heartbeat."""
        while not self.has_update.wait(max(0, self._taken_at + quiet_s - time.monotonic())):
            if time.monotonic() - self._taken_at >= quiet_s:
                return False
        return True

    def take_heartbeat(self, take_output: Callable[[], str], stopped: bool) -> bytes:
        """Leaves a reply to the answer of its call: it may be large, and the next heartbeat must not wait for it."""
        with self._lock:
            has_reply = any(isinstance(message, tuple) for message in self._messages)
            return b"" if has_reply else self.take(take_output, stopped)

    def take(self, take_output: Callable[[], str], stopped: bool = False) -> bytes:
        """Pickled, since Ray passes bytes on at a fraction of an object's cost."""
        with self._lock:
            self.has_update.clear()
            self.urgent.clear()
            self._number += 1
            self._taken_at = time.monotonic()
            progress = self.progress()
            changed = None if progress is self._progress_taken else progress
            status = HostStatus(self._number, self._messages, take_output(), changed, stopped)
            self._messages, self._progress_taken = [], progress
        return pickle.dumps(tuple(status))


class OutputBuffer:
    """What a runtime prints. It always takes more, so that a flood can't block the runtime, and keeps the newest."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._unsent = bytearray()
        self._dropped_lines = 0
        self._recent: deque[tuple[float, bytes]] = deque(maxlen=200)

    def add(self, chunk: bytes) -> None:
        with self._lock:
            self._recent.append((time.monotonic(), chunk[-_TAIL_BYTES:]))
            self._unsent += chunk
            if len(self._unsent) > _MAX_BYTES:
                cut = self._unsent.find(b"\n", _MAX_BYTES // 2) + 1 or _MAX_BYTES // 2
                self._dropped_lines += self._unsent.count(b"\n", 0, cut) or 1
                del self._unsent[:cut]

    def end_line(self, may_go_on: Callable[[], bool] = lambda: False) -> None:
        """`may_go_on` is asked while nothing can be added."""
        with self._lock:
            if self._unsent and not self._unsent.endswith(b"\n") and not may_go_on():
                self._unsent += b"\n"

    def take_lines(self) -> str:
        with self._lock:
            end = self._unsent.rfind(b"\n") + 1
            if len(self._unsent) - end > _MAX_LINE:
                self.end_line()
                end = len(self._unsent)
            text = self._unsent[:end].decode(errors="replace")
            del self._unsent[:end]
            if self._dropped_lines:
                text = f"[{self._dropped_lines} lines dropped: the output came faster than it can be shown]\n{text}"
                self._dropped_lines = 0
            return text

    def output_tail(self) -> str:
        """Only what is recent: an error that the program survived earlier is not why it died."""
        with self._lock:
            since = time.monotonic() - _TAIL_S
            recent = b"".join(chunk for written, chunk in self._recent if written > since)
            self._recent.clear()
            return recent[-_TAIL_BYTES:].decode(errors="replace")
