"""What the pipeline makes of its overrides, up to the moment when it would start a cluster."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

from pipelines import preparation, run, runner
from tests.pod.commands import EXAMPLE, REPOSITORY
from tests.small_models import chats, write_model, write_records
from tpu_ray.core.errors import InputError

RELEASED = REPOSITORY / "tests/released/9515315"


@pytest.fixture
def jobs(tmp_path, monkeypatch):
    def jobs(*overrides, options=()):
        def prepare(*args):
            prepared.append(preparation.prepare(*args))
            raise InputError("That is far enough.")

        prepared, common = [], ["+slice=v4-32", f"data.path={REPOSITORY / 'README.md'}", "model.seq_len=8"]
        monkeypatch.setattr(runner, "prepare", prepare)
        monkeypatch.setattr(sys, "argv", ["run", *options, *common, *overrides])
        run.main()
        return prepared

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(EXAMPLE)])
    with patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path / "cache")):
        yield jobs


@pytest.mark.parametrize(
    ("overrides", "mesh"),
    [
        ("model=tiny", None),
        ("model=tiny train.mesh={fsdp:-1,tensor:2}", {"fsdp": -1, "tensor": 2}),
        ("model=8b", {"fsdp": -1}),
        ("model=1b workload=torch_lm", {"fsdp": -1}),
        ("model=1b train.mesh={fsdp:4,tensor:4}", {"fsdp": 4, "tensor": 4}),
        ("model=1b train.mesh={data:-1}", {"data": -1}),
        ("model=1b train.mesh=null", None),
        ("model=1b train.sharding=replicated", None),
        ("model=1b workload=spirals", None),
    ],
)
def test_a_presets_mesh_is_only_a_default_and_no_part_of_the_model(jobs, overrides, mesh):
    [job] = jobs(*overrides.split(), options=["--config-dir", str(EXAMPLE / "conf")])
    assert job.train.mesh == mesh
    assert "_mesh_" not in str(job.settings)


@pytest.mark.parametrize(
    ("overrides", "every", "seconds"),
    [
        ("model=tiny", 20, None),
        ("model=1b", "15m", 900),
        ("model=8b checkpoint.every=1.5h", "1.5h", 5400),
        ("model=8b checkpoint.every=50", 50, None),
    ],
)
def test_large_presets_save_by_time_and_that_is_no_part_of_the_model(jobs, overrides, every, seconds):
    [job] = jobs(*overrides.split())
    assert (job.train.checkpoint_every, job.train.checkpoint_every_s) == (every, seconds)
    assert "checkpoint_every" not in str(job.settings)


@pytest.mark.parametrize(
    ("override", "folders"),
    [
        ("checkpoint.dir=saved", ["saved/job-0", "saved/job-1"]),
        ("checkpoint.dir=saved/${train.seed}", ["saved/1", "saved/2"]),
        ("checkpoint.dir=saved/${train.steps}", ["saved/40", "saved/40/job-1"]),
        ("checkpoint.dir=a,b", ["a", "b", "a/job-2", "b/job-3"]),
    ],
)
def test_no_two_jobs_of_a_sweep_share_a_checkpoint_folder(jobs, override, folders):
    found = jobs("train.seed=1,2", override, "resume=auto", options=["--multirun"])
    assert [Path(job.config.checkpoint.dir).resolve() for job in found] == [Path(own).resolve() for own in folders]


def test_a_sweeps_first_job_goes_on_where_a_release_left_it(jobs, tmp_path):
    (tmp_path / "saved").mkdir()
    (tmp_path / "saved/run.json").write_bytes(next(RELEASED.rglob("checkpoints/run.json")).read_bytes())
    found = jobs("train.seed=1,2", "checkpoint.dir=saved", "resume=auto", "pipeline=check", options=["--multirun"])
    assert [Path(job.config.checkpoint.dir).resolve() for job in found] == [
        tmp_path / "saved",
        tmp_path / "saved/job-1",
    ]


@pytest.mark.slow
def test_finetune_has_its_own_defaults_and_takes_its_steps_from_the_data(jobs, tmp_path, capsys):
    job = ("workload=finetune", f"workload.model={write_model(tmp_path / 'model')}", "data.path=chats.jsonl")
    write_records(tmp_path / "chats.jsonl", chats(400))
    [usual] = jobs(*job)
    assert (usual.train.batch_size, usual.train.mesh, usual.train.steps) == (16, {"fsdp": -1}, 40)
    assert (usual.train.checkpoint_every, "checkpoint_every" in str(usual.settings)) == ("15m", False)
    [own] = jobs(*job, "train.sharding=replicated", "data.pack=false", "train.epochs=2.5", "train.eval_batches=1")
    assert usual.corpus.train_rows < own.corpus.train_rows == 380
    assert (own.train.mesh, own.train.steps, own.train.eval_batches) == (None, 60, 2)

    np.save(tmp_path / "ids.npy", np.arange(1000))
    assert jobs(*job, "data.path=ids.npy") == []
    assert "has the token id 999, but the model's tokenizer has only 384" in capsys.readouterr().err


def test_epochs_need_a_corpus_and_change_what_a_resume_must_match(jobs, capsys):
    [by_steps], [by_epochs] = jobs(), jobs("train.epochs=1")
    assert by_epochs.train.steps == by_epochs.corpus.steps_per_epoch(32)
    assert by_epochs.settings.keys() - by_steps.settings.keys() == {"the order of the corpus's windows"}
    assert jobs("workload=spirals", "train.epochs=1", options=("--config-dir", str(EXAMPLE / "conf"))) == []
    assert "This workload reads none" in capsys.readouterr().err
