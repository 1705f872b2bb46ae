"""Whose a checkpoint folder is."""

import json
import shutil
from dataclasses import replace

import pytest

from tpu_ray.checkpoint import writer
from tpu_ray.checkpoint.identity import Claim, adopt, storable
from tpu_ray.checkpoint.store import CheckpointStore
from tpu_ray.core.errors import InputError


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


@pytest.mark.usefixtures("pipeline_spellings")
def test_an_allowed_change_takes_hold_with_the_first_save_after_it(folder):
    store, url = CheckpointStore(str(folder)), "http://me:s3cret@host/a"
    changed = claim("first", "this run", url=url, rate=0.1, rate_decay=2)
    with pytest.raises(
        InputError, match=r"rate_decay was 'unset'.*\n.*'resume_allow=\[workload.rate,workload.rate_decay\]'"
    ):
        adopt(str(folder), replace(changed, may_change=["workload.rate"]), "launch 2")
    assert adopt(str(folder), replace(changed, may_change=["workload"]), "launch 2") == "first"
    assert adopt(str(folder), claim("first", "this run", url=url), "launch 3") == "first"

    shutil.copytree(folder / "step-00000005/state", folder / "step-00000006/state")
    store.commit(6, {"settings": changed.settings}, [], keep=2)
    assert adopt(str(folder), changed, "launch 4") == "first"
    with pytest.raises(InputError, match=r"workload\.rate was 0\.1"):
        adopt(str(folder), claim("first", "this run", url=url), "launch 5")


def test_a_superseded_launch_leaves_its_successors_save_alone(folder):
    (folder / "step-00000009/state").mkdir(parents=True)
    CheckpointStore(str(folder)).become_writer("launch 2")
    with pytest.raises(InputError, match="taken it over"):
        writer.discard(str(folder), 9, "launch 1")
    assert (folder / "step-00000009").exists()
    writer.discard(str(folder), 9, "launch 2")
    assert not (folder / "step-00000009").exists()
