"""What an actor does with its host's snapshots: lends them to other hosts, and fetches theirs.

Blocks go from actor to actor as Ray's objects, so no further port is opened and the driver sees none of them.
"""

import time
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError

from tpu_ray.frameworks.protocol import Shard
from tpu_ray.host.probes.memory import host_memory
from tpu_ray.runtime.snapshot_file import BLOCK_BYTES, Block, Coverage, Index, SnapshotFiles

ROUND_S = 2
"""A fetch reports back this often, so that the driver soon notices a host that has gone."""


class _Damaged(Exception):
    """A block that has arrived is not what its host once wrote."""


class HostSnapshots:
    """The files outlive every runtime, and end with the actor."""

    def __init__(self) -> None:
        self.files = SnapshotFiles()
        self._fetching: Iterator[bool | None] = iter(())

    def room(self) -> int:
        """The bytes that snapshots could have, with those that they have now."""
        return host_memory().bytes_available + sum(file.num_bytes for file in self.files.all)

    def release(self) -> None:
        self.files.release()

    def holds(self, key: int) -> bool:
        return any(file.key() == key for file in self.files.generations)

    def index(self, key: int) -> Index | None:
        return own[1] if (own := self.files.own(key)) else None

    def lend(self, key: int, blocks: Sequence[Block]) -> list[bytes]:
        return [file.read_block(block) for file in self.files.generations if file.key() == key for block in blocks]

    def begin_fetch(self, key: int, wanted: Sequence[Shard], peers: Sequence[Any], timeout_s: float) -> None:
        """`peers` are actors, in the order in which to ask them."""
        self._fetching = self._fetch(key, wanted, peers, timeout_s)

    def go_on_fetching(self) -> bool | None:
        """Whether the host now has all that it wanted. None if it is not done yet."""
        until = time.monotonic() + ROUND_S
        while (outcome := next(self._fetching, True)) is None and time.monotonic() < until:
            pass
        return outcome

    def _fetch(
        self, key: int, wanted: Sequence[Shard], peers: Sequence[Any], timeout_s: float
    ) -> Iterator[bool | None]:
        def ask(peer: Any, method: Any, *args: Any) -> Any:
            return ray.get(peer.with_snapshots.options(name=method.__name__).remote(method, *args), timeout=timeout_s)

        file, own = self.files.fetched, self.index(key)
        file.release()
        held, values = set(own.shards if own else ()), own and own.values
        have, fetched = Coverage(held), dict[Shard, list[Block]]()
        for peer in peers:
            if not (wanted := [shard for shard in wanted if not have.covers(shard)]):
                break
            # Another peer may have the same.
            with suppress(RayError, _Damaged):
                if theirs := ask(peer, HostSnapshots.index, key):
                    offered = Coverage(theirs.shards.keys() - held)
                    shards = {part: list[Block]() for shard in wanted for part in offered.overlapping(shard)}
                    for batch in _batches(theirs, list(shards)):
                        arrived = ask(peer, HostSnapshots.lend, key, [block for _, block in batch])
                        if list(map(zlib.crc32, arrived)) != [block.checksum for _, block in batch]:
                            raise _Damaged
                        for (shard, block), data in zip(batch, arrived, strict=True):
                            shards[shard].append(block._replace(start=file.append(data)))
                        yield None
                    fetched |= shards
                    held |= shards.keys()
                    have.add(shards)
                    values = theirs.values
            yield None
        if values is not None and all(map(have.covers, wanted)):
            file.seal(key, Index(fetched, values), file.num_bytes)
            yield True
        else:
            file.release()
            yield not wanted


def _batches(index: Index, shards: Sequence[Shard]) -> Iterator[list[tuple[Shard, Block]]]:
    """Each is at most a block's size, however small the arrays are."""
    batch: list[tuple[Shard, Block]] = []
    num_bytes = 0
    for shard in shards:
        for block in index.shards[shard]:
            if num_bytes + block.length > BLOCK_BYTES:
                yield batch
                batch, num_bytes = [], 0
            batch.append((shard, block))
            num_bytes += block.length
    if batch:
        yield batch
