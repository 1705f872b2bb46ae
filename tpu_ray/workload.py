"""What a user's model implements. docs/workloads.md explains it, with examples."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np

Split = Literal["train", "eval"]


@dataclass(frozen=True)
class Rows:
    """The part of one global batch that this host's devices own."""

    seed: int
    step: int
    """Counts from 1; for the held-out split it counts evaluation batches."""
    split: Split
    batch_size: int
    """Of the global batch."""
    indices: tuple[int, ...]
    """Positions in the global batch, in the order in which to return the rows."""
    shard_index: int = 0
    """For a loader that deals out files or records itself. Hosts that share their rows have the same index."""
    shard_count: int = 1

    def __len__(self) -> int:
        return len(self.indices)

    def rngs(self) -> list[np.random.Generator]:
        """A generator for each row, the same whichever host owns it and however many hosts there are."""
        stream = (self.seed, int(self.split == "eval"), self.step)
        return [np.random.default_rng((*stream, index)) for index in self.indices]


@runtime_checkable
class Workload(Protocol):
    """A model, its data and its update. One instance lives on each host.

    A workload may also have `evaluate(state, batch) -> metrics`, which is run on held-out batches, and
    `export(state, folder)`, which one host runs after the last step, with the whole state in its own memory. The
    files that it writes to that `Path` end up in the run folder's `model/`. Three more are optional:
    `partition_specs(state)`, `warm_start(state)` and, in place of `batch` for training, `batch_iterator(rows)`.
    """

    def init(self, seed: int) -> Any:
        """All that training changes: weights, optimizer state, random keys. This is what a checkpoint holds."""

    def batch(self, rows: Rows) -> Any:
        """NumPy arrays, alone or in dicts and tuples, each with one entry per row. Depends on `rows` alone."""

    def step(self, state: Any, batch: Any) -> tuple[Any, Mapping[str, Any]]:
        """One update on the global batch: the new state, and scalar metrics that include 'loss'."""


def optional_method(workload: object, name: str) -> Callable[..., Any] | None:
    """A plain attribute of that name, such as a flag, is not taken for one."""
    method = getattr(workload, name, None)
    return method if callable(method) else None
