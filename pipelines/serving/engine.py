"""Keeps a hosted model stepping while there are requests, and hands each its text as it comes."""

import asyncio
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from pipelines.serving.batching import Batcher, Generation
from pipelines.serving.hosted import OnCpu, OnSlice


class Engine:
    """One step is under way at a time. It is never cancelled, since a gang call can't be."""

    def __init__(self, model: OnCpu | OnSlice) -> None:
        self.model, self._batcher = model, Batcher(model.context)
        self._listeners: dict[Generation, asyncio.Queue[tuple[Generation, str, bool] | Exception]] = {}
        self._stepping: asyncio.Task[None] | None = None

    async def stream(self, generations: Sequence[Generation]) -> AsyncGenerator[tuple[int, str, bool]]:
        """Each one's index, its new text, and whether that is its last. Closing this frees their slots."""
        queue: asyncio.Queue[tuple[Generation, str, bool] | Exception] = asyncio.Queue()
        try:
            for generation in generations:
                self._listeners[generation] = queue
                self._batcher.add(generation)
            if self._stepping is None or self._stepping.done():
                self._stepping = asyncio.create_task(self._step_until_idle())
            unfinished = len(generations)
            while unfinished:
                if isinstance(news := await queue.get(), Exception):
                    raise news
                generation, text, is_last = news
                unfinished -= is_last
                yield generations.index(generation), text, is_last
        finally:
            for generation in generations:
                self._forget(generation)

    async def finish(self, generations: Sequence[Generation]) -> None:
        async with aclosing(self.stream(generations)) as stream:
            async for _ in stream:
                pass

    def _forget(self, generation: Generation) -> None:
        self._listeners.pop(generation, None)
        self._batcher.remove(generation)

    async def _step_until_idle(self) -> None:
        try:
            while step := self._batcher.next_step():
                for generation in self._batcher.take(step, await self.model.advance(step)):
                    if (text := generation.unsent_text()) or generation.finish_reason:
                        self._listeners[generation].put_nowait((generation, text, bool(generation.finish_reason)))
        except Exception as error:  # Each request raises it.
            for generation, queue in list(self._listeners.items()):
                queue.put_nowait(error)
                self._forget(generation)
