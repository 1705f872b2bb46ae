"""Turns records into tokens, in their order, on all cores once there is enough to do."""

import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from pipelines.data.chat import is_whole
from pipelines.data.pretrained_tokenizer import PretrainedTokenizer
from pipelines.data.records import Chat, Pair, Record, Text
from pipelines.data.tokenizer import Tokenizer
from tpu_ray.core import InputError

BATCH_CHARACTERS = 2**17
# About as long as it takes to start the processes.
BATCHES_ALONE = 16
_RECORD_OVERHEAD = 100


@dataclass(frozen=True)
class Encoded:
    """The tokens of one record."""

    tokens: np.ndarray
    counted: np.ndarray | None = None
    """Which of them are to be learnt. None for text, which counts throughout, and may be cut anywhere."""
    is_last: bool = True
    """Of its document's pieces."""
    place: str = ""
    is_whole: bool = True
    """False if the chat template has left out a part of it."""


@dataclass(frozen=True)
class Encoder:
    """Applies a tokenizer to any kind of record."""

    tokenizer: Tokenizer
    start: tuple[int, ...] = ()
    """The tokens that go before each document."""

    def encode(self, record: Record) -> Encoded:
        tokenizer = self.tokenizer
        if isinstance(record, np.ndarray):
            return Encoded(record)
        if isinstance(record, Text):
            around = [self.start * record.is_first, (tokenizer.end_of_document,) * record.is_last]
            start, end = (np.array(own, np.int64) for own in around)
            return Encoded(np.concatenate([start, tokenizer.encode(record.text), end]), None, record.is_last)
        assert isinstance(tokenizer, PretrainedTokenizer)
        try:
            tokens, counted, whole = (
                (*_pair(record, tokenizer), True) if isinstance(record, Pair) else _chat(record, tokenizer)
            )
        except InputError as error:
            raise InputError(f"{record.place}: {error}") from None
        counted[:1] = False  # Nothing comes before it.
        return Encoded(tokens, counted, place=record.place, is_whole=whole)


def encode_all(records: Iterable[Record], encoder: Encoder) -> Iterator[Encoded]:
    """Bytes and token ids need no work that is worth another process."""
    batches, workers = _batches(records), len(os.sched_getaffinity(0))
    is_shared_out = isinstance(encoder.tokenizer, PretrainedTokenizer) and workers > 1
    for batch in islice(batches, BATCHES_ALONE if is_shared_out else None):
        yield from map(encoder.encode, batch)
    if (first := next(batches, None)) is None:
        return
    # Not forked, since the driver has threads.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"), _start_worker, (encoder,))
    pending: deque[Future[list[Encoded]]] = deque()
    try:
        for batch in chain([first], batches):
            pending.append(pool.submit(_encode_in_worker, batch))
            if len(pending) > 2 * workers:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    except BrokenProcessPool:
        raise InputError("A process that was tokenizing has died, perhaps for lack of memory. Run again.") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _pair(pair: Pair, tokenizer: PretrainedTokenizer) -> tuple[np.ndarray, np.ndarray]:
    """Apart, as a prompt is when it is served; unless the tokenizer would then put a space before the completion."""
    prompt, text = tokenizer.encode(pair.prompt), pair.prompt + pair.completion
    tokens = np.concatenate([prompt, tokenizer.encode(pair.completion)])
    counted = np.arange(len(tokens)) >= len(prompt)
    if (apart := tokenizer.decode(tokens.tolist())) != text:
        together = tokenizer.encode_spans(text, [(len(pair.prompt), len(text))])
        if tokenizer.decode(together[0].tolist()) != apart:
            tokens, counted = together
    return np.append(tokens, tokenizer.end_of_document), np.append(counted, True)


def _chat(chat: Chat, tokenizer: PretrainedTokenizer) -> tuple[np.ndarray, np.ndarray, bool]:
    if tokenizer.template is None:
        raise InputError(
            "this is a chat, but the model has no chat template. Use its instruction-tuned version, "
            "put a chat_template.jinja into its folder, or give prompts and completions."
        )
    text, spans = tokenizer.template.with_answers(chat.messages, chat.tools)
    return *tokenizer.encode_spans(text, spans), is_whole(text, chat.messages)


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch, length = [], 0
    for record in records:
        batch.append(record)
        content = (
            record.text if isinstance(record, Text) else record if isinstance(record, np.ndarray) else repr(record)
        )
        length += len(content) + _RECORD_OVERHEAD
        if length >= BATCH_CHARACTERS:
            yield batch
            batch, length = [], 0
    if batch:
        yield batch


# The rest runs in the workers.

_encoder: Encoder


def _start_worker(encoder: Encoder) -> None:
    global _encoder
    _encoder = encoder
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """If that is killed, the pool's queue would wait for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _encode_in_worker(batch: list[Record]) -> list[Encoded]:
    return [_encoder.encode(record) for record in batch]
