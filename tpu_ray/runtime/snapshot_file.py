"""One host's shards of one snapshot, in a file that exists only in memory. Its actor owns it, and runtimes borrow it.

The file has a header, the shards, and their index. The header is cleared first and written last, so a snapshot that
was cut short is none.
"""

import mmap
import os
import pickle
import struct
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from math import prod
from typing import NamedTuple, TypeVar

import numpy as np

from tpu_ray.frameworks.protocol import Box, Shard

T = TypeVar("T")

BLOCK_BYTES = 16 * 2**20
# The snapshot's key, and the start, length and checksum of its index.
_HEADER = struct.Struct("4Q")
_MAX_THREADS = 16


class Block(NamedTuple):
    """A stretch of a shard's bytes."""

    start: int
    length: int
    checksum: int


class Index(NamedTuple):
    """What a file holds."""

    shards: dict[Shard, list[Block]]
    values: bytes
    """All of the state that is no array, as the engine has pickled it."""


class SnapshotFile:
    """It is on no file system, so the size of /dev/shm is no limit, and it goes with the last process that has it."""

    def __init__(self, descriptor: int | None = None) -> None:
        self.descriptor = os.memfd_create("tpu-ray-snapshot") if descriptor is None else descriptor
        self._mapped: mmap.mmap | None = None

    @property
    def num_bytes(self) -> int:
        return os.fstat(self.descriptor).st_size

    def key(self) -> int:
        """0 if it holds no snapshot."""
        return self._header()[0]

    def index(self, key: int) -> Index | None:
        """None unless it holds this snapshot."""
        own, start, length, checksum = self._header()
        if own != key or start + length > self.num_bytes:
            return None
        pickled = os.pread(self.descriptor, length, start)
        return pickle.loads(pickled) if zlib.crc32(pickled) == checksum else None

    def write(self, key: int, shards: Mapping[Shard, np.ndarray], values: bytes) -> None:
        """The mapping is kept, since pages that are in use fill many times faster than new ones."""
        self.invalidate()
        end = _HEADER.size + sum(array.nbytes for array in shards.values())
        if self.num_bytes < end:
            os.ftruncate(self.descriptor, end)
        if self._mapped is None or len(self._mapped) != end:
            self._mapped = mmap.mmap(self.descriptor, end)
            self._mapped.madvise(mmap.MADV_DONTFORK)
        target, start, work = np.frombuffer(self._mapped, np.uint8), _HEADER.size, []
        for shard, array in shards.items():
            flat = array.reshape(-1).view(np.uint8)
            work += [(shard, start + at, flat[at : at + BLOCK_BYTES]) for at in range(0, len(flat), BLOCK_BYTES)]
            start += len(flat)

        def copy(_: Shard, at: int, data: np.ndarray) -> Block:
            target[at : at + len(data)] = data
            return Block(at, len(data), zlib.crc32(data.data))

        index = Index({shard: [] for shard in shards}, values)
        for (shard, _, _), block in zip(work, _each(lambda job: copy(*job), work, end), strict=True):
            index.shards[shard].append(block)
        self.seal(key, index, end)

    def append(self, data: bytes) -> int:
        """Gives its start."""
        start = max(_HEADER.size, self.num_bytes)
        self._put(data, start)
        return start

    def seal(self, key: int, index: Index, end: int) -> None:
        """`end` is that of the last block."""
        pickled, end = pickle.dumps(index), max(_HEADER.size, end)
        self._put(pickled, end)
        os.ftruncate(self.descriptor, end + len(pickled))
        self._put(_HEADER.pack(key, end, len(pickled), zlib.crc32(pickled)), 0)

    def read_block(self, block: Block) -> bytes:
        return os.pread(self.descriptor, block.length, block.start)

    def read(self, blocks: Sequence[Block]) -> np.ndarray:
        """A copy, since a device may go on using the memory that it is given."""
        data = np.empty(sum(block.length for block in blocks), np.uint8)
        for block in blocks:
            os.preadv(self.descriptor, [data[block.start - blocks[0].start :][: block.length].data], block.start)
        return data

    def is_whole(self, index: Index) -> bool:
        blocks = [block for own in index.shards.values() for block in own]
        return all(_each(lambda block: zlib.crc32(self.read_block(block)) == block.checksum, blocks, self.num_bytes))

    def invalidate(self) -> None:
        self._put(bytes(_HEADER.size), 0)

    def release(self) -> None:
        """Gives the memory back."""
        self._mapped = None
        os.ftruncate(self.descriptor, 0)

    def _header(self) -> tuple[int, ...]:
        return _HEADER.unpack(os.pread(self.descriptor, _HEADER.size, 0).ljust(_HEADER.size, b"\0"))

    def _put(self, data: bytes, start: int) -> None:
        if os.pwrite(self.descriptor, data, start) != len(data):
            raise MemoryError("The host has no room for its snapshot.")


def _each(work: Callable[..., T], jobs: Sequence[object], num_bytes: int) -> list[T]:
    """Copying and summing let go of the GIL, and one core is far slower than a host's memory."""
    if num_bytes < BLOCK_BYTES:
        return list(map(work, jobs))
    with ThreadPoolExecutor(min(_MAX_THREADS, len(os.sched_getaffinity(0)))) as pool:
        return list(pool.map(work, jobs))


class Coverage:
    """Shards of one snapshot, of which any two are the same or apart. Another layout's can be cut from them."""

    def __init__(self, shards: Iterable[Shard] = ()) -> None:
        self._by_name: defaultdict[str, set[Shard]] = defaultdict(set)
        self.add(shards)

    def add(self, shards: Iterable[Shard]) -> None:
        for shard in shards:
            self._by_name[shard.name].add(shard)

    def overlapping(self, wanted: Shard) -> list[Shard]:
        alike = (own for own in self._by_name[wanted.name] if own.itemsize == wanted.itemsize)
        return [own for own in alike if len(own.box) == len(wanted.box) and _volume(_shared(own.box, wanted.box))]

    def covers(self, wanted: Shard) -> bool:
        return sum(_volume(_shared(own.box, wanted.box)) for own in self.overlapping(wanted)) == _volume(wanted.box)

    def cut(self, wanted: Shard, read: Callable[[Shard], np.ndarray]) -> np.ndarray:
        """The shard's bytes, from those that `read` gives."""
        if (parts := self.overlapping(wanted)) == [wanted]:
            return read(wanted)
        whole = np.empty((*wanted.shape, wanted.itemsize), np.uint8)
        for part in parts:
            shared = _shared(part.box, wanted.box)
            whole[_within(shared, wanted.box)] = read(part).reshape(*part.shape, -1)[_within(shared, part.box)]
        return whole.reshape(-1)


def _shared(one: Box, other: Box) -> Box:
    return tuple((max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(one, other, strict=True))


def _volume(box: Box) -> int:
    return prod(max(0, stop - start) for start, stop in box)


def _within(inner: Box, outer: Box) -> tuple[slice, ...]:
    return tuple(slice(a[0] - b[0], a[1] - b[0]) for a, b in zip(inner, outer, strict=True))


class SnapshotFiles:
    """A host's files: two generations of its own, and one for what it has fetched from other hosts."""

    COUNT = 3

    def __init__(self, descriptors: Sequence[int | None] = (None,) * COUNT) -> None:
        self.all = [SnapshotFile(descriptor) for descriptor in descriptors]
        *self.generations, self.fetched = self.all

    @property
    def descriptors(self) -> list[int]:
        return [file.descriptor for file in self.all]

    def own(self, key: int) -> tuple[SnapshotFile, Index] | None:
        return next(((file, index) for file in self.generations if (index := file.index(key))), None)

    def release(self) -> None:
        for file in self.all:
            file.release()
