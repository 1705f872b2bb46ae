"""Loads one host's batches ahead of the steps, on a thread."""

import pickle
import zlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np

from tpu_ray.core.errors import Cause, Diagnosis, GangError, InputError, Severity
from tpu_ray.core.settings import setting
from tpu_ray.core.text import size
from tpu_ray.frameworks.batches import as_iterator, checked_batch, load_batch, map_arrays
from tpu_ray.training.config import TrainConfig
from tpu_ray.workload import Rows, Workload, optional_method

T = TypeVar("T")

MAX_QUEUED_BYTES = 512 * 2**20
MAX_POSITION_BYTES = 4 * 2**20


@dataclass(frozen=True)
class Position:
    """Where a host's input stands after a batch."""

    digest: int | None = None
    """Of that batch."""
    iterator_state: bytes | None = None


@dataclass(frozen=True)
class Batch:
    """A loaded batch."""

    arrays: Any
    num_bytes: int
    after: Position


class BatchLoader:
    """Calls the workload for one batch at a time and in order, so its loader needs no locks."""

    def __init__(self, workload: Workload, rows: Rows, config: TrainConfig, warn: Callable[[Diagnosis], None]) -> None:
        """`rows` are those of step 1."""
        self.position = Position()
        """As of the last batch that was used, however many more are loaded."""
        self._workload, self._rows, self._config, self._warn = workload, rows, config, warn
        self._make_iterator = optional_method(workload, "batch_iterator")
        self._iterator: Any = None
        self._thread = ThreadPoolExecutor(1)
        self._depth = config.prefetch
        self._step = 1
        self._next: Batch | None = None
        self._later: deque[Future[Batch]] = deque()
        self._held_out: dict[int, Future[Batch]] = {}
        self._has_loaded_ahead = False

    def peek(self) -> Batch:
        """The next step's batch. A loader's error is raised here, once its step has come."""
        if self._next is None:
            self._next = self._from_queue() if self._later else self._now(self._training_batch, self._step)
        return self._next

    def load_ahead(self) -> None:
        """Only once steps run: before that a restore may move the position, and no short deadline would apply."""
        room = min(self._depth, max(1, MAX_QUEUED_BYTES // max(1, self.peek().num_bytes)))
        # Several at a time, since waking the thread can cost more than a batch does.
        if room - len(self._later) <= room // 8:
            return
        for step in range(self._step + 1 + len(self._later), min(self._step + room, self._config.steps) + 1):
            self._later.append(self._thread.submit(self._training_batch, step))

    def advance(self) -> None:
        self.position, self._next = self.peek().after, None
        self._step += 1

    def seek(self, step: int, position: Position) -> int | None:
        """Goes on after this step. Gives the digest that the step's batch has now, if there is one to compare."""
        if (step + 1, position) == (self._step, self.position):
            return None
        self._discard_queue()
        self._now(self._close_iterator)
        self._step, self._next, self.position = step + 1, None, position
        if self._make_iterator or position.digest is None:
            return None
        return self._now(self._training_batch, step).after.digest

    def held_out(self, index: int) -> Batch:
        ahead = self._has_loaded_ahead and self._depth
        if index not in self._held_out:
            self._held_out = {index: _finished(self._now(self._load, replace(self._rows, step=index, split="eval")))}
        if ahead and index < self._config.eval_batches and index + 1 not in self._held_out:
            rows = replace(self._rows, step=index + 1, split="eval")
            self._held_out = {index: self._held_out[index], index + 1: self._thread.submit(self._load, rows)}
        return self._held_out[index].result()

    def close(self) -> None:
        self._discard_queue()
        self._thread.submit(self._close_iterator)
        self._thread.shutdown(wait=False)

    def _now(self, function: Callable[..., T], *args: Any) -> T:
        """Until `batch` has shown that it works on the thread, or while nothing is ahead, it is called from here."""
        needs_thread = self._depth and (self._make_iterator or self._has_loaded_ahead or self._later)
        if self._depth and not needs_thread:
            self._thread.submit(int).result()  # A discarded load may still be running.
        return self._thread.submit(function, *args).result() if needs_thread else function(*args)

    def _from_queue(self) -> Batch:
        try:
            batch = self._later.popleft().result()
        except Exception as error:
            if self._has_loaded_ahead or self._make_iterator or isinstance(error, OSError):
                raise
            # It may be tied to the main thread, as a connection to SQLite is.
            self._discard_queue()
            batch, self._depth = self._now(self._training_batch, self._step), 0
            summary = (
                f"`batch` works only on the main thread, so no batch is loaded ahead. Elsewhere it raised {error!r}"
            )
            fix = f"Open files and connections inside `batch`, or set {setting('prefetch')} to 0."
            self._warn(Diagnosis(Cause.USER_ERROR, summary, fix, severity=Severity.WARNING))
        else:
            self._has_loaded_ahead = True
        return batch

    def _discard_queue(self) -> None:
        while self._later:
            self._later.pop().cancel()

    def _close_iterator(self) -> None:
        iterator, self._iterator = self._iterator, None
        if close := optional_method(iterator, "close"):
            close()

    def _training_batch(self, step: int) -> Batch:
        return self._load(replace(self._rows, step=step))

    def _load(self, rows: Rows) -> Batch:
        """The stack probe knows a busy loader by this function's name."""
        iterates, digest, num_bytes = self._make_iterator and rows.split == "train", 0, 0

        def copied(array: np.ndarray) -> np.ndarray:
            nonlocal digest, num_bytes
            array = np.array(array, order="C")  # A loader may fill the same buffer again.
            digest, num_bytes = zlib.crc32(array.reshape(-1).view(np.uint8).data, digest), num_bytes + array.nbytes
            return array

        arrays = map_arrays(copied, self._iterate(rows) if iterates else load_batch(self._workload, rows))
        state = pickle.dumps(self._iterator.get_state()) if iterates else None
        if state and len(state) > MAX_POSITION_BYTES:
            raise InputError(
                f"The state of batch_iterator takes {size(len(state))}, and the limit is {size(MAX_POSITION_BYTES)}. "
                "Keep positions and seeds in it, and no data."
            )
        return Batch(arrays, num_bytes + len(state or b""), Position(digest, state))

    def _iterate(self, rows: Rows) -> Any:
        if self._iterator is None:
            assert self._make_iterator
            iterator = as_iterator(self._make_iterator(self._rows))
            if missing := [name for name in ("get_state", "set_state") if not optional_method(iterator, name)]:
                raise InputError(
                    f"batch_iterator gave a {type(iterator).__name__}, which has no {' or '.join(missing)}. "
                    "Without them a restart would repeat data. Add them, or use `batch(rows)`."
                )
            if self.position.iterator_state is not None:
                iterator.set_state(pickle.loads(self.position.iterator_state))
            self._iterator = iterator
        try:
            return checked_batch(next(self._iterator), rows, "batch_iterator")
        except StopIteration:
            summary = f"batch_iterator has ended after {rows.step - 1} of the {self._config.steps} steps"
            fix = f"Make it repeat its data, or lower {setting('steps')}, and resume the run."
            raise GangError(Diagnosis(Cause.USER_ERROR, summary, fix)) from None


def _finished(batch: Batch) -> Future[Batch]:
    future: Future[Batch] = Future()
    future.set_result(batch)
    return future
