import errno
import json
import math
import os
import resource
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.standins.gcs import fake_gcs
from tpu_ray.checkpoint.store import CheckpointStore, DamagedCheckpoint
from tpu_ray.core.errors import InputError
from tpu_ray.core.files import Folder


@pytest.fixture(
    params=["local", *(pytest.param(own, marks=pytest.mark.slow) for own in ("bucket", "hierarchical", "zonal"))]
)
def folder(request, tmp_path):
    if request.param == "local":
        yield Folder(str(tmp_path / "run [1]*"))
    else:
        with fake_gcs():
            yield Folder(f"gs://{request.param}/run")


@pytest.fixture
def store(folder):
    return CheckpointStore(folder.location)


def write_state(store, step):
    store.begin(step)
    Folder(store.state_location(step)).write("shards/0", b"weights")


def save(store, step, keep=9, history=()):
    write_state(store, step)
    store.commit(step, {"sum": step}, list(history), keep)


def entries(first, last, loss):
    return [{"step": step, "loss": loss} for step in range(first, last + 1)]


def test_a_new_folder_is_empty(store):
    assert (store.identity(), store.steps(), store.history(9), store.has_mark("token", 0)) == (None, [], [], False)


def test_only_committed_steps_exist(store):
    for step in (0, 99_999_999, 100_000_000):
        save(store, step)
    write_state(store, 7)
    assert store.steps() == [100_000_000, 99_999_999, 0]
    assert store.read(0) == {"sum": 0}
    with pytest.raises(DamagedCheckpoint, match=r"commit.json can't be read"):
        store.read(7)


def test_a_step_without_files_is_not_committed(store):
    save(store, 1)
    with pytest.raises(FileNotFoundError, match="Nothing was saved"):
        store.commit(2, {}, [], keep=1)
    assert store.steps() == [1]


def test_pruning_keeps_the_newest_and_spares_later_steps_and_other_files(store, folder):
    others = ["notes.txt", "step-1/mine", "step-00000001.bak/mine", "history/mine.json"]
    for name in others:
        folder.write(name, b"mine")
    for step in (1, 2, 9):
        save(store, step, history=entries(step, step, 0.5))
    write_state(store, 3)
    save(store, 4, keep=2)
    assert store.steps() == [9, 4, 2]
    assert not folder.exists("step-00000001")
    assert not folder.exists("step-00000003")
    assert [folder.read(name) for name in others] == [b"mine"] * len(others)
    assert store.history(4) == entries(1, 2, 0.5)


def test_a_damaged_step_does_not_take_a_whole_one_s_place(store, folder):
    save(store, 1)
    save(store, 2)
    folder.remove("step-00000002/state")
    save(store, 3, keep=2)
    assert store.read(1) == {"sum": 1}
    save(store, 4, keep=2)
    assert store.steps() == [4, 3]


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("state/shards/0", None, "shards/0 is missing"),
        ("state/shards/0", b"we", "shards/0 has 2 bytes, not 7"),
        ("commit.json", b"", "commit.json is damaged"),
        ("commit.json", b"\xff\xfe\xfd", "commit.json is damaged"),
        ("commit.json", b'{"format": "tpu_ray.checkpoints", "version": 1}', "commit.json is damaged"),
    ],
)
def test_damage_is_named_and_the_step_can_be_saved_again(store, folder, name, content, reason):
    save(store, 1)
    folder.remove(f"step-00000001/{name}")
    if content is not None:
        folder.write(f"step-00000001/{name}", content)
    with pytest.raises(DamagedCheckpoint, match=reason):
        store.read(1)
    save(store, 1)
    assert store.read(1) == {"sum": 1}


def test_discard_frees_a_failed_save_but_not_a_committed_one(store, folder):
    save(store, 1)
    write_state(store, 2)
    for step in (1, 2, 3):
        store.discard(step)
    assert store.read(1) == {"sum": 1}
    assert not folder.exists("step-00000002")


def test_a_commit_that_finds_the_disk_full_costs_nothing(tmp_path):
    store = CheckpointStore(str(tmp_path))
    save(store, 1)
    write_state(store, 2)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(OSError, match=os.strerror(errno.EFBIG)):
            store.commit(2, {"long": "x" * 2000}, [], keep=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (store.steps(), store.read(1)) == ([1], {"sum": 1})
    assert os.listdir(tmp_path / "step-00000002") == ["state"]


def test_history_has_each_step_once_from_its_latest_attempt(store):
    save(store, 2, history=entries(1, 2, 1.0))
    save(store, 6, history=entries(3, 6, 2.0))
    # Back to step 2, as when step 6 is damaged.
    save(store, 4, history=entries(3, 4, 3.0))
    save(store, 8, history=entries(5, 8, math.inf))
    assert store.history(7) == [*entries(1, 2, 1.0), *entries(3, 4, 3.0), *entries(5, 7, math.inf)]


def test_damaged_history_is_left_out_with_a_warning(store, folder, caplog):
    save(store, 1, history=entries(1, 1, 1.0))
    save(store, 2, history=entries(2, 2, 1.0))
    folder.write("history/00000001.json", b"{")
    assert store.history(2) == entries(2, 2, 1.0)
    assert "00000001.json is damaged" in caplog.text


@pytest.mark.parametrize("name", ["run.json", "step-00000001/commit.json", "history/00000001.json"])
def test_a_newer_format_is_refused(store, folder, name):
    store.claim({})
    save(store, 1)
    folder.write(name, json.dumps({**json.loads(folder.read(name)), "version": 2}).encode())
    with pytest.raises(InputError, match=f"{name} has format version 2"):
        store.identity(), store.read(1), store.history(1)


def test_one_of_several_racing_runs_gets_the_folder(store):
    start = threading.Barrier(6)

    def claim(number):
        start.wait()
        CheckpointStore(store.location).claim({"run": number})

    with ThreadPoolExecutor(6) as pool:
        errors = [future.exception() for future in [pool.submit(claim, number) for number in range(6)]]
    assert store.identity() == {"run": errors.index(None)}
    assert sum(isinstance(error, InputError) and "resume=True" in str(error) for error in errors) == 5


def test_a_folder_is_taken_over_only_on_request_and_only_without_checkpoints(store, folder):
    store.claim({"run": 1})
    save(store, 1, history=entries(1, 1, 1.0))
    for replace in (False, True):
        with pytest.raises(InputError, match=r"up to step 1.*resume=True.*another checkpoint_dir"):
            store.claim({"run": 2}, replace=replace)
    folder.remove("step-00000001/commit.json")
    folder.write("notes.txt", b"mine")
    with pytest.raises(InputError, match="belongs to another run"):
        store.claim({"run": 2})
    assert store.identity() == {"run": 1}
    store.claim({"run": 2}, replace=True)
    assert (store.identity(), store.history(9)) == ({"run": 2}, [])
    assert set(folder.sizes("")) == {"notes.txt", "run.json"}


@pytest.mark.parametrize("name", ["run.json", "step-00000005/weights", "history/00000005.json"])
def test_other_files_with_our_names_are_refused_and_left_alone(store, folder, name):
    folder.write(name, b"{}")
    with pytest.raises(InputError, match=r"another checkpoint_dir"):
        store.claim({}, replace=True)
    assert folder.sizes("") == {name: 2}


def test_marks_are_seen_by_all_and_leave_no_trace(store, folder):
    def marks(token):
        return {rank for rank in (0, 1, 3, 12) if store.has_mark(token, rank)}

    assert marks("a") == set()
    for token, rank in (("a", 0), ("a", 12), ("a-1", 3)):
        CheckpointStore(store.location).leave_mark(token, rank)
    assert marks("a") == {0, 12}
    store.clear_mark("a", 0)
    store.clear_mark("a", 12)
    assert (marks("a"), marks("a-1")) == (set(), {3})
    store.clear_mark("a-1", 3)
    assert folder.names() == []


@pytest.mark.parametrize("location", ["", "s3://bucket/run", "gs://", "gs://bucket//run", "gs://bucket/run[1]"])
def test_a_bad_location_is_refused(location):
    with pytest.raises(InputError, match=r"checkpoint_dir"):
        CheckpointStore(location)


def test_a_file_in_the_folder_s_place_is_refused(tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(InputError, match="Not a directory"):
        CheckpointStore(str(tmp_path / "file")).claim({})


@pytest.mark.slow
def test_a_missing_or_read_only_bucket_is_refused():
    with fake_gcs() as gcs:
        gcs.read_only.add("bucket")
        with pytest.raises(InputError, match=r"(?s)Can't use gs://bucket/run.*denied"):
            CheckpointStore("gs://bucket/run").claim({})
        with pytest.raises(InputError, match="Can't use gs://absent/run"):
            CheckpointStore("gs://absent/run").claim({})


def test_a_bucket_without_the_extra_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(InputError, match=r"pip install .*\[gcs\]"):
        CheckpointStore("gs://bucket/run")
