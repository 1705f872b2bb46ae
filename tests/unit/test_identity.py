"""Whose a checkpoint folder is."""

import json

import pytest

from tpu_ray.errors import InputError
from tpu_ray.training.checkpoint_store import CheckpointStore
from tpu_ray.training.identity import Claim, adopt, storable


def claim(key, resume, steps=9, **settings):
    return Claim(key, storable({"workload": {"label_key": "coarse", **settings}}), steps, resume)


@pytest.fixture
def folder(tmp_path):
    """With one checkpoint, of the run 'first'."""
    adopt(str(tmp_path), claim("first", "never", api_key="s3cret-one", url="http://me:s3cret@host/a"), "launch 1")
    (tmp_path / "step-00000005/state").mkdir(parents=True)
    (tmp_path / "step-00000005/state/arrays").write_text("x")
    CheckpointStore(str(tmp_path)).commit(5, {}, [], keep=1)
    return tmp_path


def test_a_credential_may_change_and_is_never_stored_but_any_other_setting_must_stay(folder):
    same = {"api_key": "s3cret-two", "url": "http://me:s3cret@host/a"}
    assert adopt(str(folder), claim("second", "if possible", **same), "launch 2") == "first"
    assert "s3cret" not in json.dumps(CheckpointStore(str(folder)).identity())
    for change, message in [
        ({"label_key": "fine"}, "label_key was 'coarse', and is now 'fine'"),
        ({"url": "http://me:s3cret@host/b"}, "workload.url"),
        ({"steps": 4}, "already reached step 5"),
    ]:
        with pytest.raises(InputError, match=message):
            adopt(str(folder), claim("second", "if possible", **same | change), "launch 3")


def test_only_the_newest_launch_may_write(folder):
    store = CheckpointStore(str(folder))
    store.require_writer("launch 1")
    adopt(str(folder), claim("first", "this run", url="http://me:s3cret@host/a"), "launch 2")
    with pytest.raises(InputError, match="another launch"):
        store.require_writer("launch 1")


def test_a_named_run_is_never_quietly_started_again(folder):
    with pytest.raises(InputError, match="checkpoints are not in"):
        adopt(str(folder / "unmounted"), claim("first", "this run"), "launch 2")
    with pytest.raises(InputError, match="belongs to another run"):
        adopt(str(folder), claim("other", "this run"), "launch 2")
