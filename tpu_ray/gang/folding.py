"""Shortens the lines of many hosts: `fold` merges identical ones, and `thin` drops most of those that are alike."""

import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator
from heapq import heappop, heappush
from itertools import count

_MOST_ALIKE = 16
_WORD = re.compile(r"\w+")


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
    if len({ranks[0] for ranks, _ in lines}) <= _MOST_ALIKE:
        yield from lines
        return
    forms = [_WORD.sub(lambda word: word[0] if word[0].isalpha() else "0", line) for _, line in lines]
    alike: dict[str, list[list[int]]] = defaultdict(list)
    for form, (ranks, _) in zip(forms, lines, strict=True):
        alike[form].append(ranks)
    speakers = {
        form: min(firsts) for form, groups in alike.items() if len(firsts := {own[0] for own in groups}) > _MOST_ALIKE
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
