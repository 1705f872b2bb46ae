"""The driver's side of snapshots in host memory: when to take one, which there are, and how to bring one back."""

import math
import uuid
from collections import Counter, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from tpu_ray.checkpoint.snapshot_writer import SnapshotHeld, SnapshotRequest, SnapshotTaken, SnapshotWriter
from tpu_ray.core.errors import Cause, Diagnosis, Severity
from tpu_ray.core.settings import setting
from tpu_ray.core.text import size
from tpu_ray.gang.actors import with_snapshots
from tpu_ray.gang.controller import GangController
from tpu_ray.gang.worker_group import WorkerGroup
from tpu_ray.host.snapshots import ROUND_S, HostSnapshots

Source = Literal["memory", "peer"]

_GENERATIONS = 2
# One more copy lies in RAM while a snapshot or a checkpoint is being taken.
_COPIES = _GENERATIONS + 1
_TRAINING_PER_COST = 100
_LEAST_INTERVAL_S = 1
# Cheap snapshots make up for a slow one, so that noise does not widen the gap.
_MOST_CREDIT_S = 10
_GUESSED_BYTES_PER_S = 4e9
_RELEASE_TIMEOUT_S = 5


@dataclass(frozen=True)
class Snapshot:
    """One that all hosts have finished."""

    key: int
    step: int
    input_position: dict[str, Any]
    """The driver keeps it, so that it outlives any host."""


class SnapshotInterval:
    """Spaces snapshots so that they cost at most a hundredth of the training time. It is told all times."""

    def __init__(self, guessed_cost_s: float = 0) -> None:
        self._owed_s, self._since_s = _TRAINING_PER_COST * guessed_cost_s, 0.0

    def trained(self, seconds: float) -> None:
        self._owed_s, self._since_s = max(self._owed_s - seconds, -_MOST_CREDIT_S), self._since_s + seconds

    def took_one(self, cost_s: float) -> None:
        self._owed_s, self._since_s = self._owed_s + _TRAINING_PER_COST * cost_s, 0.0

    def steps_left(self, step_s: float) -> int:
        return math.ceil(max(self._owed_s, _LEAST_INTERVAL_S - self._since_s) / step_s)


class SnapshotManager:
    """Keeps track of the two newest snapshots."""

    def __init__(self, gang: GangController, every: int | str) -> None:
        """`every` is a number of steps, "auto" or "off"."""
        self.interval = SnapshotInterval()
        self.requested: SnapshotRequest | None = None
        """The one that the hosts have yet to answer. There is never a second, which would overwrite the newest."""
        self._gang, self._every = gang, every
        self._kept: deque[Snapshot] = deque(maxlen=_GENERATIONS)
        self._writers: WorkerGroup
        self._measured: object = None
        self._without: set[int] = set()
        self._warned: set[str] = set()

    @property
    def step(self) -> int:
        """That of the newest."""
        return self._kept[-1].step if self._kept else 0

    @property
    def is_on(self) -> bool:
        return self._every != "off" and len(self._without) < self._gang.num_hosts

    @property
    def is_on_everywhere(self) -> bool:
        return self._every != "off" and not self._without

    def attach(self, writers: WorkerGroup) -> None:
        """For new runtimes. On new hosts, it finds out which have the room."""
        self._writers, self.requested, hosts = writers, None, self._gang.hosts
        if self._every == "off" or self._measured == hosts.handles:
            return
        sizes = writers.run(SnapshotWriter.num_bytes)
        rooms = hosts.ask_all(lambda _, actor: with_snapshots(actor, HostSnapshots.room))
        # Emulated hosts share one machine's RAM.
        sharing = Counter(node.address for node in hosts.nodes)
        needs = [_COPIES * own * sharing[node.address] for own, node in zip(sizes, hosts.nodes, strict=True)]
        self._measured, self._without = list(hosts.handles), set()
        self.interval = SnapshotInterval(max(sizes) / _GUESSED_BYTES_PER_S)
        if short := [rank for rank, need in enumerate(needs) if need > rooms[rank]]:
            why = f"they need {size(needs[short[0]])} of RAM, and {size(rooms[short[0]])} is free"
            self._go_without(short, Cause.HOST_MEMORY_EXHAUSTED, why)

    def next_step(self, recorded: int, first: int, step_s: float) -> int | None:
        """After which step the next is due, from `first` on. The hosts have reported the steps up to `recorded`."""
        if not self.is_on:
            return None
        if isinstance(self._every, int):
            return -(-first // self._every) * self._every
        return None if self.requested or not step_s else max(first, recorded + self.interval.steps_left(step_s))

    def request(self) -> SnapshotRequest:
        keep = self._kept[-1].key if self._kept else 0
        # Random, since the hosts may hold those of an earlier run.
        self.requested = SnapshotRequest(uuid.uuid4().int >> 64 | 1, keep, frozenset(self._without))
        return self.requested

    def record(self, taken: Sequence[SnapshotTaken], step: int, input_position: dict[str, Any] | None) -> None:
        """The hosts' answers to the request. Without a position, the snapshot is not to be used."""
        assert self.requested is not None
        key, self.requested = self.requested.key, None
        self.interval.took_one(max(host.cost_s for host in taken))
        if failed := [rank for rank, host in enumerate(taken) if host.problem]:
            self._go_without(failed, Cause.UNKNOWN, f"taking one failed with {taken[failed[0]].problem}")
        if input_position is not None and self.is_on:
            self._kept.append(Snapshot(key, step, input_position))

    def take(self, step: int, input_position: dict[str, Any]) -> None:
        """While the hosts are idle."""
        if self.is_on:
            self.record(self._writers.run(SnapshotWriter.take, self.request()), step, input_position)

    def restore(
        self, oldest: int, find_fault: Callable[[int], str | None], *, newest_only: bool
    ) -> tuple[Snapshot, Source] | None:
        """Loads the newest that is whole, and of this step or a later one. `find_fault` looks at a loaded state."""
        while self._kept and (snapshot := self._kept[-1]).step >= oldest:
            if source := self._load(snapshot):
                if not (fault := find_fault(snapshot.step)):
                    return snapshot, source
                self._warn_of_damage(snapshot, fault, [])
            if newest_only:
                break
            self._kept.pop()
        return None

    def forget(self) -> None:
        """For when the run has gone on from another state."""
        self._kept.clear()

    def release(self) -> None:
        """Frees the hosts' memory."""
        self.forget()
        gang = self._gang
        if self._measured and gang.holds_slice:
            unreachable = gang.dispatcher.unreachable if gang.dispatcher else ()
            gang.hosts.try_all(
                lambda _, actor: with_snapshots(actor, HostSnapshots.release), _RELEASE_TIMEOUT_S, unreachable
            )

    def _load(self, snapshot: Snapshot) -> Source | None:
        held: list[SnapshotHeld] = self._writers.run(SnapshotWriter.examine, snapshot.key)
        if damaged := [rank for rank, host in enumerate(held) if host.was_damaged]:
            self._warn_of_damage(snapshot, "its bytes do not match their checksums", damaged)
        needs_peers = any(host.missing for host in held)
        if needs_peers and not self._fetch(snapshot.key, held):
            return None
        self._writers.run(SnapshotWriter.load, snapshot.key)
        return "peer" if needs_peers else "memory"

    def _fetch(self, key: int, held: Sequence[SnapshotHeld]) -> bool:
        gang, timeout_s = self._gang, self._gang.spec.timeouts.heartbeat_s
        hosts, per_slice, holders = gang.hosts, gang.spec.shape.hosts, []
        for group, unreachable in [(hosts, set[int]()), *gang.leaving]:
            holds = group.try_all(
                lambda _, actor: with_snapshots(actor, HostSnapshots.holds, key), timeout_s, unreachable
            )
            holders += [(rank, group.handles[rank]) for rank, own in enumerate(holds) if own is True]

        def begin(rank: int, actor: Any) -> Any:
            # The same worker of another slice most likely has the same shards, and so no host is asked by all.
            nearest = sorted(holders, key=lambda holder: (holder[0] - rank) % per_slice)
            peers = [peer for _, peer in nearest if peer is not actor] if held[rank].missing else []
            return with_snapshots(actor, HostSnapshots.begin_fetch, key, held[rank].missing, peers, timeout_s)

        hosts.ask_all(begin)
        outcomes = [None]
        while None in outcomes and False not in outcomes:
            round_s = ROUND_S + 2 * timeout_s
            outcomes = hosts.ask_all(lambda _, actor: with_snapshots(actor, HostSnapshots.go_on_fetching), round_s)
            gang.running().raise_if_stopped()
        return False not in outcomes

    def _go_without(self, ranks: Collection[int], cause: Cause, why: str) -> None:
        self._without.update(ranks)
        nodes = self._gang.hosts.nodes
        if new := [rank for rank in ranks if nodes[rank].node_id not in self._warned]:
            self._warned.update(nodes[rank].node_id for rank in new)
            fix = (
                "Training goes on, and a restart uses another host's snapshot or the last checkpoint. "
                f"Setting {setting('snapshot_every')} to off hides this."
            )
            summary = f"no snapshots are kept in memory: {why}"
            self._gang.observer.warning(Diagnosis(cause, summary, fix, new, severity=Severity.WARNING))

    def _warn_of_damage(self, snapshot: Snapshot, why: str, ranks: list[int]) -> None:
        summary = f"the snapshot of step {snapshot.step} is damaged, so another copy or an earlier state is used: {why}"
        fix = "Nothing now. If it recurs on one host, have that host replaced."
        self._gang.observer.warning(Diagnosis(Cause.UNKNOWN, summary, fix, ranks, severity=Severity.WARNING))


def describe_restore(step: int, source: str) -> str:
    where = {"memory": ", in the hosts' memory", "peer": ", copied between hosts", "storage": ""}[source]
    return f"Continuing from the {'snapshot' if where else 'checkpoint'} of step {step}{where}"
