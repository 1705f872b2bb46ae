"""One log from all hosts, with identical lines folded. It has a thread of its own, since a terminal may block."""

import logging
import math
import re
import threading
import time
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from heapq import heappop, heappush
from itertools import count

from tpu_ray.core.redaction import redact
from tpu_ray.core.text import plain

# Lines wait this long for the other hosts to print the same.
_QUIET_S = 0.5
_MAX_WAIT_S = 2
_MAX_WAITING_CHARACTERS = 16 * 2**20
_MAX_WAITING_LINES = 400_000
_FLUSH_TIMEOUT_S = 20

_MAX_ALIKE = 16
_WORD = re.compile(r"\w+")


def _lines(text: str) -> list[str]:
    # A progress bar redraws itself after each carriage return.
    return [plain(line.rstrip("\r").rpartition("\r")[2]) for line in redact(text).split("\n")[:-1]]


class HostOutput:
    """Queues the hosts' output, and hands it on in folded batches."""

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
                self._characters > _MAX_WAITING_CHARACTERS or self._line_count > _MAX_WAITING_LINES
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
            deadline = time.monotonic() + _MAX_WAIT_S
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


def fold(printed: dict[int, list[str]]) -> Iterator[tuple[list[int], str]]:
    """Keeps each host's own order. A line goes out once every host that has it has got to it."""
    queues = {rank: deque(lines) for rank, lines in sorted(printed.items()) if lines}
    to_come = {rank: Counter(lines) for rank, lines in queues.items()}
    hosts_with = Counter(line for counts in to_come.values() for line in counts)
    heads: dict[str, list[int]] = defaultdict(list)
    # Complete lines first. If hosts disagree on the order there is none, and the one that most wait at goes first.
    candidates: list[tuple[float, int, str, int]] = []
    order = count()

    def advance(ranks: Iterable[int]) -> None:
        reached = [(queues[rank].popleft(), rank) for rank in ranks if queues[rank]]
        for line, rank in reached:
            heads[line].append(rank)
        for line in dict.fromkeys(line for line, _ in reached):
            waiting = len(heads[line])
            heappush(candidates, (-math.inf if waiting == hosts_with[line] else -waiting, next(order), line, waiting))

    advance(queues)
    while candidates:
        _, _, line, waiting = heappop(candidates)
        if waiting != len(heads.get(line, ())):
            continue
        ranks = sorted(heads.pop(line))
        yield ranks, line
        for rank in ranks:
            to_come[rank][line] -= 1
            hosts_with[line] -= not to_come[rank][line]
        advance(ranks)


def thin(lines: list[tuple[list[int], str]]) -> Iterator[tuple[list[int], str]]:
    """Where many hosts print lines that differ only in their numbers, one host's stand for all."""
    if len({ranks[0] for ranks, _ in lines}) <= _MAX_ALIKE:
        yield from lines
        return
    forms = [_WORD.sub(lambda word: word[0] if word[0].isalpha() else "0", line) for _, line in lines]
    alike: dict[str, list[list[int]]] = defaultdict(list)
    for form, (ranks, _) in zip(forms, lines, strict=True):
        alike[form].append(ranks)
    speakers = {
        form: min(firsts) for form, groups in alike.items() if len(firsts := {own[0] for own in groups}) > _MAX_ALIKE
    }
    left_out: list[list[int]] = []
    for form, (ranks, line) in zip(forms, lines, strict=True):
        if speakers.get(form, ranks[0]) == ranks[0]:
            yield ranks, line
        else:
            left_out.append(ranks)
    if left_out:
        hosts = sorted({rank for ranks in left_out for rank in ranks})
        yield hosts, f"[{len(left_out)} more lines like these, with other numbers, are in the log]"
