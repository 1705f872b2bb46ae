"""The register stage, where a run is not the usual one."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import tpu_ray
from pipelines.serving.pyfunc import load
from pipelines.serving.request import Request
from pipelines.serving.source import ModelSource
from tests.pod.pods import live_placement_groups
from tests.standins.gcs import fake_gcs
from tests.unit.test_tracking_mlflow import uploaders
from tpu_ray.deploy.connect import joined


def test_a_users_export_is_registered_and_the_slice_does_not_wait_for_mlflow(user, v4_8, tmp_path):
    run = user.small_job("slice=v4-8", f"cluster={v4_8}", "train.steps=2", "workload._target_=exporting.Exporting")
    [uploader] = run.wait_for(lambda: uploaders(run.folder))
    uploader.suspend()
    try:
        run.wait_for(lambda: run.events("model_stored"))
        with joined(v4_8):
            run.wait_for(lambda: not live_placement_groups())
        assert "[register]" not in run.stdout
    finally:
        uploader.kill()  # The stage gives up, and the run's end delivers the model after all.
    assert run.finish().summary["model_uri"] == "models:/exporting/1"
    assert "[register] exporting is not in MLflow yet" in run.stdout
    assert "Model: models:/exporting/1" in run.stdout
    assert user.mlflow().get_model_version("exporting", "1").run_id == run.summary["mlflow_run_id"]
    assert "serve_command" not in run.summary

    from mlflow.artifacts import download_artifacts

    stored = download_artifacts(user.mlflow().get_model_version_download_uri("exporting", "1"), dst_path=str(tmp_path))
    assert np.load(f"{stored}/nested/state.npz")["n"] == 2


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give the driver a disk that the hosts cannot see")
def test_hosts_that_share_no_folder_register_too_and_a_later_stage_still_has_the_slice(user, v4_8):
    (user.folder / "mine.py").write_text("def last(job):\n    return job.gang.run(lambda: 'still here')[0]\n")
    overrides = ["slice=v4-8", f"cluster={v4_8}", "train.steps=1", "pipeline.stages=[train,register,mine.last]"]
    job = [sys.executable, "-m", "pipelines.run", *overrides, "register.name=apart", "hydra.run.dir=disk/run"]
    own_disk = 'mkdir disk && mount -t tmpfs none disk && "$@" && cp -r disk/run .'
    command = ["unshare", "--mount", "sh", "-c", own_disk, "sh", *job]
    ended = subprocess.run(command, cwd=user.folder, env=os.environ | user.env, capture_output=True, text=True)
    assert "[mine.last] still here" in ended.stdout, ended.stdout + ended.stderr
    summary = json.loads((user.folder / "run/summary.json").read_text())
    assert (summary["checkpoint_dir"], summary["model_uri"]) == (None, "models:/apart/1")
    stored = Path(user.mlflow().get_model_version_download_uri("apart", "1").removeprefix("file://"))
    assert (stored / "weights.npz").read_bytes() == (user.folder / "run/weights.npz").read_bytes()
    assert load(stored).generate(Request("a", 1)).finish_reason == "length"


def test_an_export_without_weights_is_no_model(user, two_v4_16):
    job = ("slice=v4-16", f"cluster={two_v4_16}", "train.steps=2", "pipeline.stages=[train,register]")
    run = user.small_job(*job, "workload._target_=exporting.ExportingNoWeights").finish(1)
    assert "but no weights" in run.summary["diagnosis"]["summary"]
    assert "model" not in run.summary
    assert run.saved_steps == [2]
    assert not user.mlflow().search_model_versions("name = 'exporting_no_weights'")


def test_a_reference_model_over_the_limit_is_streamed_to_shared_storage_and_served_from_there(user, v4_8, tmp_path):
    job = ("slice=v4-8", f"cluster={v4_8}", "train.steps=1", "pipeline.stages=[train,register]", "register.name=large")
    with fake_gcs() as gcs:
        cloud = ("checkpoint.dir=gs://bucket/run", *(f"runtime.env.{name}={own}" for name, own in gcs.env.items()))
        run = user.pipeline(*job, *cloud, "register.max_gib=0.0001").finish()
        fetched = ModelSource(run.summary["model_uri"], user.tracking_uri).fetch(tmp_path)
        saved = tpu_ray.read_checkpoint("gs://bucket/run")["params"]["embedding"]
    assert user.mlflow().get_model_version("large", "1").source == run.summary["model"]
    assert run.summary["model"].startswith("gs://bucket/run/models/step-00000001-")
    assert not list(run.folder.rglob("*.npz"))
    assert (np.load(f"{fetched.model.location}/weights.npz")["params/embedding"] == saved).all()
    assert load(Path(fetched.model.location)).generate(Request("a", 1)).finish_reason == "length"
