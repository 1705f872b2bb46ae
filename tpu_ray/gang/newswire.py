"""Carries calls to the actors, and brings their news back in order. It runs on the monitor's thread."""

import pickle
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError

from tpu_ray.core.messages import Call
from tpu_ray.gang.actors import ActorGroup
from tpu_ray.gang.calls import GangCall
from tpu_ray.host.actor import MAX_CALLS
from tpu_ray.host.status import HostStatus

_MIN_WAIT_S = 0.02
_MAX_WAIT_S = 0.25


def _if_quick(refs: list[Any], round_s: float) -> list[bytes] | None:
    """One wait for all hosts costs much less than a callback from each, but nothing else is heard meanwhile."""
    try:
        return list(ray.get(refs, timeout=min(max(_MIN_WAIT_S, round_s), _MAX_WAIT_S)))
    except RayError:
        return None


class Newswire:
    def __init__(
        self,
        hosts: ActorGroup,
        generation: int,
        schedule: Callable[[Callable[[], None]], None],
        hear: Callable[[int, bool], None],
        read: Callable[[int, HostStatus], None],
        lose: Callable[[int, Exception], None],
    ) -> None:
        """`schedule` gets work onto the monitor's thread. `hear` learns of each answer as it arrives, and whether it
        has overtaken another. `read` gets them in order.
        """
        self.open = True
        self._actors, self._generation, self._round_s = list(hosts.actors), generation, hosts.round_s
        self._schedule, self._hear, self._read, self._lose = schedule, hear, read, lose
        self._calls_numbered = 0
        self._unsent: deque[GangCall] = deque()
        self._answers_due: dict[int, int] = {}
        self._next = [1 for _ in self._actors]
        self._early: list[dict[int, HostStatus]] = [{} for _ in self._actors]
        for rank in range(len(self._actors)):
            self._poll(rank)

    def send(self, call: GangCall) -> None:
        call.number = self._calls_numbered
        self._calls_numbered += 1
        self._unsent.append(call)
        self._send_next()

    def _send_next(self) -> None:
        if not (self.open and self._unsent and len(self._answers_due) < MAX_CALLS):
            return
        call = self._unsent.popleft()
        packed, call.packed = call.packed, None
        assert packed is not None
        self._answers_due[call.number] = len(self._actors)
        inline, stored = ([packed.function], []) if isinstance(packed.function, bytes) else ([], [packed.function])
        request = pickle.dumps((self._generation, *Call(call.number, inline, call.released)))
        refs = [
            actor.call.options(name=call.name).remote(request, *stored, *attachments)
            for actor, attachments in zip(self._actors, packed.attachments, strict=True)
        ]
        count = partial(self._count_answer, call.number)
        if len(self._answers_due) == 1 and (answers := _if_quick(refs, self._round_s)):
            for rank, answer in enumerate(answers):
                self._schedule(partial(self._receive, rank, answer, count))
        else:
            for rank, ref in enumerate(refs):
                self._expect(rank, ref, count)

    def _count_answer(self, number: int) -> None:
        self._answers_due[number] -= 1
        if not self._answers_due[number]:
            del self._answers_due[number]
            self._send_next()

    def _poll(self, rank: int) -> None:
        if self.open:
            ref = self._actors[rank].poll.remote(self._generation, self._round_s)
            self._expect(rank, ref, partial(self._poll, rank))

    def _expect(self, rank: int, ref: Any, then: Callable[[], None]) -> None:
        def arrived(future: Future[bytes]) -> None:
            self._schedule(partial(self._receive, rank, future.exception() or future.result(), then))

        ref.future().add_done_callback(arrived)

    def _receive(self, rank: int, answer: bytes | BaseException, then: Callable[[], None]) -> None:
        if not isinstance(answer, bytes):
            self._lose(rank, answer if isinstance(answer, Exception) else RuntimeError(repr(answer)))
            return
        then()
        if answer:
            news = HostStatus(*pickle.loads(answer))
            self._early[rank][news.number] = news
        while self._next[rank] in self._early[rank]:
            self._read(rank, self._early[rank].pop(self._next[rank]))
            self._next[rank] += 1
        self._hear(rank, bool(self._early[rank]))
