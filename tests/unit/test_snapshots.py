"""A snapshot's file, the cutting of shards, and the interval."""

import os
from itertools import pairwise, product

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpu_ray.checkpoint.snapshots import SnapshotInterval
from tpu_ray.frameworks.protocol import Shard
from tpu_ray.host.snapshots import _batches
from tpu_ray.runtime.snapshot_file import BLOCK_BYTES, Coverage, SnapshotFile


@pytest.fixture
def file():
    file = SnapshotFile()
    yield file
    os.close(file.descriptor)


def whole(arrays):
    return {Shard(name, tuple((0, n) for n in own.shape), own.itemsize): own for name, own in arrays.items()}


def test_arrays_of_any_size_come_back_and_the_file_is_reused_and_not_in_dev_shm(file):
    large = np.random.default_rng(0).integers(256, size=2 * BLOCK_BYTES + 3, dtype=np.uint8)
    others = {"empty": np.zeros((0, 3)), "scalar": np.array(1.5), "turned": np.arange(6).reshape(2, 3).T}
    sizes = set()
    for key in (1, 2):
        shards = whole({"large": large + key, **others})
        file.write(key, shards, b"values")
        index = file.index(key)
        assert (file.is_whole(index), index.values, file.index(key - 1)) == (True, b"values", None)
        assert all(file.read(index.shards[shard]).tobytes() == own.tobytes() for shard, own in shards.items())
        sizes.add(file.num_bytes // 1000)
    assert len(sizes) == 1
    assert os.fstat(file.descriptor).st_dev != os.stat("/dev/shm").st_dev


def test_no_damaged_byte_goes_unnoticed(file):
    file.write(5, whole({"a": np.arange(9), "b": np.ones(3)}), b"values")
    for at in range(file.num_bytes):
        before = os.pread(file.descriptor, 1, at)
        os.pwrite(file.descriptor, bytes([before[0] ^ 4]), at)
        assert (index := file.index(5)) is None or not file.is_whole(index)
        os.pwrite(file.descriptor, before, at)
    assert file.is_whole(file.index(5))


def test_a_peer_is_asked_for_all_of_its_blocks_and_for_at_most_a_block_at_a_time(file):
    sizes = [2 * BLOCK_BYTES + 3, *[BLOCK_BYTES // 3] * 4]
    shards = whole({str(at): np.zeros(size, np.uint8) for at, size in enumerate(sizes)})
    file.write(1, shards, b"")
    asked = [sum(block.length for _, block in batch) for batch in _batches(file.index(1), list(shards))]
    assert (sum(asked), max(asked)) == (sum(sizes), BLOCK_BYTES)


grids = st.tuples(*[st.sets(st.integers(1, 5)).map(lambda cuts: [0, *sorted(cuts), 6])] * 2)


@given(grids, grids)
def test_any_layouts_shards_are_cut_from_any_others_but_not_when_one_is_missing(old, new):
    array = np.arange(36, dtype=np.int16).reshape(6, 6)

    def shards(grid):
        return [Shard("a", box, 2) for box in product(*map(pairwise, grid))]

    def read(shard):
        return array[tuple(slice(*own) for own in shard.box)].flatten().view(np.uint8)

    have = Coverage(shards(old))
    assert all(have.covers(own) and np.array_equal(have.cut(own, read), read(own)) for own in shards(new))
    assert not all(map(Coverage(shards(old)[1:]).covers, shards(new)))


@given(st.floats(0.005, 30), st.lists(st.floats(0.0001, 5), min_size=1, max_size=50))
def test_all_snapshots_but_the_last_have_cost_at_most_a_hundredth(step_s, costs_s):
    interval, trained_s, spent_s = SnapshotInterval(), 0, 0
    for cost_s in costs_s:
        stretch_s = max(1, interval.steps_left(step_s)) * step_s
        interval.trained(stretch_s)
        trained_s += stretch_s
        assert spent_s <= trained_s / 100 + 1e-9
        interval.took_one(cost_s)
        spent_s += cost_s


@pytest.mark.parametrize(("cost_s", "steps"), [(0.001, 4), (0.25, 100)])
def test_the_interval_is_no_longer_than_the_cost_needs_and_at_least_a_second(cost_s, steps):
    interval = SnapshotInterval()
    interval.took_one(cost_s)
    assert interval.steps_left(0.25) == steps
