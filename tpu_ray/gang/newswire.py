"""Carries calls to the actors, and brings their news back in order. It runs on the monitor's thread."""

import pickle
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Any

import ray

from tpu_ray.gang.calls import GangCall
from tpu_ray.gang.hosts import Hosts
from tpu_ray.host.news import News
from tpu_ray.runtime.messages import Call


class Newswire:
    def __init__(
        self,
        hosts: Hosts,
        generation: int,
        schedule: Callable[[Callable[[], None]], None],
        read: Callable[[int, News], None],
        lose: Callable[[int, Exception], None],
    ) -> None:
        """`schedule` gets work onto the monitor's thread."""
        self.polling = True
        self._actors, self._generation = list(hosts.actors), generation
        self._round_s = hosts.round_s
        self._schedule, self._read, self._lose = schedule, read, lose
        self._calls_sent = 0
        self._next = [1 for _ in self._actors]
        self._early: list[dict[int, News]] = [{} for _ in self._actors]
        for rank in range(len(self._actors)):
            self._poll(rank)

    def send(self, call: GangCall) -> None:
        packed, call.packed = call.packed, None
        assert packed is not None
        call.number = self._calls_sent
        self._calls_sent += 1
        inline, stored = ([packed.function], []) if isinstance(packed.function, bytes) else ([], [packed.function])
        request = pickle.dumps((self._generation, Call(call.number, inline, call.code, call.released)))
        shared = ray.put(request) if call.code else request
        for rank, actor in enumerate(self._actors):
            self._expect(rank, actor.call.options(name=call.name).remote(shared, *stored, *packed.attachments[rank]))

    def _poll(self, rank: int) -> None:
        self._expect(rank, self._actors[rank].poll.remote(self._generation, self._round_s), polled=True)

    def _expect(self, rank: int, ref: Any, polled: bool = False) -> None:
        ref.future().add_done_callback(lambda future: self._schedule(partial(self._receive, rank, future, polled)))

    def _receive(self, rank: int, answer: Future[bytes], polled: bool) -> None:
        if isinstance(error := answer.exception(), Exception):
            self._lose(rank, error)
            return
        if polled and self.polling:
            self._poll(rank)
        if not answer.result():
            return
        news: News = pickle.loads(answer.result())
        self._early[rank][news.number] = news
        while self._next[rank] in self._early[rank]:
            self._read(rank, self._early[rank].pop(self._next[rank]))
            self._next[rank] += 1
