"""Weights reach the driver whole, in replies of bounded size."""

import pickle
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpu_ray.frameworks.protocol import Pieces
from tpu_ray.training import export
from tpu_ray.training.worker import TrainWorker


class Hosts:
    """Real workers, whose engines hold these parts of one array."""

    def __init__(self, array, places_by_host):
        self.largest_reply = self.copies = 0
        self._workers = [TrainWorker.__new__(TrainWorker) for _ in places_by_host]
        for worker, places in zip(self._workers, places_by_host, strict=True):
            parts = [(place, np.asarray(array[place])) for place in places]
            worker._engine, worker._pieces = SimpleNamespace(pieces=self._copier(array.shape, parts)), None

    def _copier(self, shape, parts):
        def pieces(name):
            self.copies += 1
            return Pieces(shape, parts)

        return pieces

    def run(self, method, *args):
        replies = pickle.dumps([method(worker, *args) for worker in self._workers])
        self.largest_reply = max(self.largest_reply, len(replies))
        return pickle.loads(replies)


def fetched(hosts, folder):
    export.fetch_weights(hosts, ["params/w", "opt_state/w"], folder / "weights.npz")
    with np.load(folder / "weights.npz") as stored:
        assert list(stored) == ["params/w"]
        return stored["params/w"]


@given(st.lists(st.integers(0, 5), max_size=4), st.integers(1, 400), st.sampled_from(["f4", "i8", "?"]), st.data())
def test_any_array_split_anywhere_arrives_as_it_is(tmp_path_factory, shape, max_bytes, dtype, data):
    array = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
    places = [[(slice(None),) * array.ndim], []]
    if shape:
        axis = data.draw(st.integers(0, array.ndim - 1))
        cut = data.draw(st.integers(0, shape[axis]))
        halves = (slice(cut, None), slice(0, cut))
        places = [[tuple(half if own == axis else slice(None) for own in range(array.ndim))] for half in halves]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(export, "MAX_BLOCK_BYTES", max_bytes)
        np.testing.assert_array_equal(fetched(Hosts(array, places), tmp_path_factory.mktemp("w")), array, strict=True)


def test_no_reply_is_large_even_where_one_layer_is(tmp_path):
    array = np.random.default_rng(0).random((2, 3000, 3000), np.float32)
    hosts = Hosts(array, [[(slice(None), slice(None), slice(start, start + 1500))] for start in (0, 1500)])
    assert (fetched(hosts, tmp_path) == array).all()
    assert hosts.largest_reply <= 32 * 2**20 < array[0].nbytes
    assert hosts.copies == 2


def test_bfloat16_is_widened_and_a_missing_part_leaves_no_file(tmp_path):
    array = np.arange(4).astype(ml_dtypes.bfloat16)
    with pytest.raises(ValueError, match="2 of a block's 4"):
        fetched(Hosts(array, [[(slice(0, 2),)]]), tmp_path)
    assert list(tmp_path.iterdir()) == []
    np.testing.assert_array_equal(
        fetched(Hosts(array, [[(slice(None),)]]), tmp_path), np.arange(4, dtype="f4"), strict=True
    )
