"""A stored model's way into MLflow's registry and out again, with real stores and no cluster."""

import os
import subprocess
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from pipelines.serve import build_app, serve
from pipelines.serving.stored import Manifest
from tests.standins.mlflow_server import OutageProxy
from tests.unit.test_stored_model import write_version_1
from tests.unit.test_tracking_mlflow import connect, end
from tpu_ray.cli.sync import sync_run
from tpu_ray.core.errors import InputError
from tpu_ray.tracking.mlflow import tracker
from tpu_ray.tracking.mlflow.download import fetch_model
from tpu_ray.tracking.run_folder import RunFolder

pytestmark = pytest.mark.usefixtures("clean_surroundings")


def launch(path, uri, digest, write, **options):
    folder = RunFolder(path)
    own = tracker.Tracker(folder, tracking_uri=uri, experiment="e", run_name="r", run_key="key", **options)
    own.start()
    (path / "draft").mkdir()
    write(path / "draft")
    if (path / "model").exists():
        (path / "model").rename(path / f"before-{digest}-{folder.launch.number}")
    (path / "draft").rename(path / "model")
    own.register(path / "model", "mine", 7, digest)
    return folder, own


def language_model(folder):
    write_version_1(folder)
    Manifest.read(folder).write(folder)


def plain_files(folder):
    (folder / "notes.txt").write_text("later")


@pytest.mark.slow
def test_an_outage_loses_no_model_and_a_state_is_registered_once(server, server_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tracker, "_OUTAGE_S", 0.5)
    with OutageProxy(server, "no-artifacts") as proxy:
        uri, run = proxy.url.replace("://", "://me:s3cret@"), tmp_path / "my run"
        folder, first = launch(run, uri, "one", language_model, flush_timeout_s=2)
        first.wait_for_registration(0)
        end(folder)
        assert (first.close(), first.model_uri) == (False, None)
        client = connect(server)
        assert client.get_run(first.run_id).info.status == "FINISHED"

        # A resume in the same folder replaces model/ while the first is still owed.
        proxy.mode = "up"
        for _ in range(2):
            folder, later = launch(run, uri, "two", plain_files)
            later.wait_for_registration(0)
            assert later.model_uri == "models:/mine/2"
            end(folder)
            assert later.close()
        assert sync_run(run, uri) == 0
        assert "Registered: models:/mine/1\nRegistered: models:/mine/2\n" in capsys.readouterr().out
        assert sorted(version.version for version in client.search_model_versions()) == ["1", "2"]
        stored = client.get_run(first.run_id)
        assert len(stored.outputs.model_outputs) == len(client.search_logged_models([stored.info.experiment_id])) == 2

        with patch.dict(os.environ, MLFLOW_TRACKING_URI=uri):
            fetched = Path(fetch_model("models:/mine/1", first.store, tmp_path / "first").location)
        assert Manifest.read(fetched).kind == "jax_lm"
        assert (fetched / "weights.npz").read_bytes() == (run / "before-two-2/weights.npz").read_bytes()
        with pytest.raises(InputError, match="not a language model"):
            serve("models:/mine/latest", tracking_uri=uri)
        for model, cause in (("models:/mine/3", "newest version of mine is 2"), ("models:/x@best", "Its models: mine")):
            with pytest.raises(InputError, match=cause) as refusal:
                serve(model, tracking_uri=uri)
            assert "s3cret" not in str(refusal.value)
    written = [path for root in (tmp_path, server_folder) for path in root.rglob("*") if path.is_file()]
    assert not [path for path in written if b"s3cret" in path.read_bytes()]


@pytest.mark.slow
@pytest.mark.parametrize("on_server", [False, True])
def test_a_model_that_is_registered_by_its_location_is_found_there_and_never_uploaded(server, tmp_path, on_server):
    uri, shared = server if on_server else f"sqlite:///{tmp_path}/mlflow.db", tmp_path / "shared model"
    shared.mkdir()
    language_model(shared)
    folder = RunFolder(tmp_path / "run")
    own = tracker.Tracker(folder, tracking_uri=uri, experiment="by location", run_name="r")
    own.start()
    own.register(str(shared), "large", 7, "digest", by_location=True)
    own.wait_for_registration(0)
    end(folder)
    assert (own.close(), own.model_uri) == (True, "models:/large/1")
    client = connect(uri)
    try:
        assert fetch_model("models:/large/latest", uri, tmp_path / "scratch").location == str(shared)
        assert on_server or client.get_model_version("large", "1").source == str(shared)
        assert list(tmp_path.rglob("weights.npz")) == [shared / "weights.npz"]
        shared.rename(tmp_path / "moved")
        with pytest.raises(InputError, match=r"registered by its location, .*shared model"):
            fetch_model("models:/large/1", uri, tmp_path / "scratch")
    finally:
        client.delete_registered_model("large")


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        ("models:/jax_lm", {}, "Write models:/NAME/VERSION"),
        ("models:/jax_lm/one", {}, "Write models:/NAME/VERSION"),
        ("models:/jax_lm/1", {}, "no MLflow store at"),
        (".", {}, "not a language model"),
        (".", {"slice": "v4-33"}, "nearest valid names"),
        (".", {"route": "no slash"}, "route must be"),
        (".", {"port": 70000}, "port must be"),
        (".", {"env": {"A": "b"}}, "need --slice"),
    ],
)
def test_a_wrong_model_or_option_is_refused_before_there_is_a_cluster(tmp_path, model, options, cause):
    with pytest.raises(InputError, match=cause):
        serve(model, cluster="127.0.0.1:9", **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_command_exits_2_and_its_process_imports_neither_mlflow_nor_a_framework():
    script = (
        "import atexit, runpy, sys;"
        "atexit.register(lambda: print({'mlflow', 'jax', 'torch'} & set(sys.modules)));"
        "import pipelines.run, pipelines.serving.application;"
        "runpy.run_module('pipelines.serve', run_name='__main__')"
    )
    ended = subprocess.run([sys.executable, "-c", script, "models:/x/1"], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (2, "set()\n")
    assert ended.stderr.startswith("Error: There is no MLflow store")


@pytest.mark.parametrize("args", [{}, {"model": "models:/mine/1", "port": 8000}])
def test_a_serve_config_file_is_told_which_args_there_are(args):
    with pytest.raises(InputError, match="args takes model, tracking_uri, slice"):
        build_app(args)
