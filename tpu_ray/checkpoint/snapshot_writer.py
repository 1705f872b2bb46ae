"""The runtimes' side of snapshots. It imports no Ray, as the driver's side does."""

import time
from contextlib import nullcontext
from dataclasses import dataclass

from tpu_ray.core.messages import Phase
from tpu_ray.frameworks.protocol import Engine, Phases, Shard
from tpu_ray.runtime.snapshot_file import Coverage, SnapshotFiles

# A smaller one takes well under a second, so a step's deadline serves for it.
_SLOW_BYTES = 2**28


@dataclass(frozen=True)
class SnapshotRequest:
    """What the driver asks of every host."""

    key: int
    keep: int
    """The key of the generation that must not be overwritten."""
    without: frozenset[int]
    """The ranks that take none."""


@dataclass(frozen=True)
class SnapshotTaken:
    """One host's answer."""

    cost_s: float = 0
    problem: str | None = None


@dataclass(frozen=True)
class SnapshotHeld:
    """What one host has of a snapshot that is to be loaded."""

    missing: list[Shard]
    was_damaged: bool


class SnapshotWriter:
    """Copies one host's shards to the memory that its actor owns, and back."""

    def __init__(self, engine: Engine, files: SnapshotFiles, phases: Phases, rank: int) -> None:
        self._engine, self._files, self._phases, self._rank = engine, files, phases, rank
        self._num_bytes: int | None = None

    def close(self) -> None:
        """Lets go of the state. The driver's handle on this object may live on, as in a traceback."""
        del self._engine

    def num_bytes(self) -> int:
        if self._num_bytes is None:
            self._num_bytes = sum(shard.num_bytes for shard in self._engine.shards())
        return self._num_bytes

    def take(self, request: SnapshotRequest) -> SnapshotTaken:
        """No other host is waited for."""
        if self._rank in request.without:
            return SnapshotTaken()
        began = time.monotonic()
        file = min(self._files.generations, key=lambda own: own.key() == request.keep)
        try:
            with self._phases.phase(Phase.SAVING) if self.num_bytes() > _SLOW_BYTES else nullcontext():
                file.write(request.key, *self._engine.copy_shards())
        except Exception as error:  # A snapshot is not worth a run.
            return SnapshotTaken(problem=f"{type(error).__name__}: {error}")
        return SnapshotTaken(time.monotonic() - began)

    def examine(self, key: int) -> SnapshotHeld:
        """A copy that is damaged is given up, so that no other host asks for it either."""
        own = self._files.own(key)
        with self._phases.phase(Phase.LOADING):
            is_whole = own is not None and own[0].is_whole(own[1])
        damaged = [] if is_whole else [file for file in self._files.generations if file.key() == key]
        for file in damaged:
            file.invalidate()
        have = Coverage(own[1].shards if own and is_whole else ())
        return SnapshotHeld([shard for shard in self._engine.shards() if not have.covers(shard)], bool(damaged))

    def load(self, key: int) -> None:
        """From this host's own copy, and from what its actor has fetched."""
        held = [(file, index) for file in self._files.all if (index := file.index(key))]
        places = {shard: (file, blocks) for file, index in held for shard, blocks in index.shards.items()}
        have = Coverage(places)
        with self._phases.phase(Phase.LOADING):
            self._engine.load_shards(
                lambda wanted: have.cut(wanted, lambda own: places[own][0].read(places[own][1])), held[0][1].values
            )
        self._files.fetched.release()
