"""Databricks and Unity Catalog, through MLflow's own client."""

import sys
from pathlib import Path

import pytest

from pipelines import run
from pipelines.serving.stored import Manifest, mlflow_model_problem
from tests.standins.databricks import SCHEMA, TOKEN, USER, fake_databricks
from tests.unit.test_registration import language_model, plain_files
from tests.unit.test_tracking_mlflow import connect, end, steps, train
from tpu_ray.core.errors import InputError
from tpu_ray.tracking.mlflow import tracker
from tpu_ray.tracking.mlflow.download import fetch_model
from tpu_ray.tracking.mlflow.uri import check_tracking_uri, uses_unity_catalog
from tpu_ray.tracking.run_folder import RunFolder

pytestmark = pytest.mark.usefixtures("clean_surroundings")

NAME = f"{SCHEMA}.mine"


@pytest.fixture
def workspace(server):
    with fake_databricks(server) as workspace:
        yield workspace


def launch(path, experiment, **options):
    folder = RunFolder(path)
    own = tracker.Tracker(
        folder, tracking_uri="databricks", experiment=experiment, run_name="r", run_key=path.parent.name, **options
    )
    own.start()
    return folder, own


def register(own, path, write, name, digest):
    path.mkdir()
    write(path)
    own.register(path, name, 7, digest)
    own.wait_for_registration(0)
    return own.model_uri


@pytest.mark.slow
def test_a_model_is_registered_once_and_fetched(workspace, server, tmp_path):
    folder, own = launch(tmp_path / "run", "tpu_ray")
    train(folder, 1, 2)
    workspace.unwritable = "/Models/main/models/mine/1/"  # That version is never finished.
    assert register(own, tmp_path / "a", language_model, NAME, "one") == f"models:/{NAME}/2"
    end(folder)
    assert own.close()

    folder, own = launch(tmp_path / "run", "tpu_ray")
    train(folder, 2, 3)
    assert register(own, tmp_path / "b", language_model, NAME, "one") == f"models:/{NAME}/2"
    end(folder)
    assert own.close()
    stored = connect(server).get_run(own.run_id)
    assert connect(server).get_experiment(stored.info.experiment_id).name == f"/Users/{USER}/tpu_ray"
    assert (stored.info.status, steps(connect(server), own.run_id)) == ("FINISHED", [1, 2, 3])

    workspace.models[NAME].append(workspace.models[NAME][0] | {"version": "3"})
    fetched = fetch_model(f"models:/{NAME}/latest", "databricks", tmp_path / "scratch")
    assert Manifest.read(fetched.location).kind == "jax_lm"
    assert Path(fetched.location, "weights.npz").read_bytes() == (tmp_path / "a/weights.npz").read_bytes()
    assert fetched.kept_at == f"models:/{NAME}/2"  # Only the catalog may read its own bucket.
    assert not [
        path for path in (tmp_path / "run").rglob("*") if path.is_file() and TOKEN.encode() in path.read_bytes()
    ]


@pytest.mark.slow
def test_a_large_model_stays_where_it_is(workspace, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    language_model(shared)
    folder, own = launch(tmp_path / "run", "/Shared/large")
    own.register(str(shared), NAME, 7, "digest", by_location=True)
    end(folder)
    assert (own.close(), own.model_uri) == (True, f"models:/{NAME}/1")
    assert sorted(Path(path).name for path in workspace.files) == ["MLmodel", "location.txt"]
    assert fetch_model(own.model_uri, "databricks", tmp_path / "scratch").location == str(shared)


@pytest.mark.slow
def test_a_resume_corrects_a_name_that_was_refused(workspace, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(tracker, "_OUTAGE_S", 0.5)
    folder, own = launch(tmp_path / "run", "/Shared/corrected", flush_timeout_s=2)
    assert register(own, tmp_path / "model", plain_files, "main.mistyped.mine", "digest") is None
    end(folder)
    assert not own.close()
    assert "Schema 'main.mistyped' does not exist" in caplog.text

    folder, own = launch(tmp_path / "run", "/Shared/corrected")
    own.register(tmp_path / "model", NAME, 7, "digest")
    end(folder)
    assert (own.close(), own.model_uri) == (True, f"models:/{NAME}/1")
    assert workspace.files["/Models/main/models/mine/1/notes.txt"] == b"later"


@pytest.mark.parametrize(
    ("uri", "registry"),
    [
        *((uri, None) for uri in ("databricks", "databricks://profile", "http://127.0.0.1:9")),
        ("databricks", "databricks"),
        *(("http://127.0.0.1:9", own) for own in ("databricks-uc", "databricks-uc://profile", "uc:http://127.0.0.1:9")),
    ],
)
def test_the_registry_is_the_one_that_mlflow_would_take(uri, registry, monkeypatch):
    from mlflow.tracking._model_registry.utils import _resolve_registry_uri
    from mlflow.utils.uri import is_databricks_unity_catalog_uri, is_oss_unity_catalog_uri

    monkeypatch.setenv("MLFLOW_REGISTRY_URI", registry or "")
    taken = _resolve_registry_uri(tracking_uri=uri)
    assert uses_unity_catalog(uri) == (is_databricks_unity_catalog_uri(taken) or is_oss_unity_catalog_uri(taken))


@pytest.mark.parametrize("name", ["null", "models.mine", "main..mine", "a.b.c.d"])
def test_a_name_that_the_catalog_would_refuse_is_refused_before_training(name, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "argv", ["run", "+slice=v4-32", "mlflow.tracking_uri=databricks", f"register.name={name}"])
    assert run.main() == 2
    assert "register.name=CATALOG.SCHEMA." in capsys.readouterr().err
    assert not list(tmp_path.rglob("events.jsonl"))


@pytest.mark.parametrize("uri", ["databricks:", "databricks:/profile", "databricks-uc"])
def test_a_uri_that_mlflow_would_refuse(uri):
    with pytest.raises(InputError, match="databricks://PROFILE"):
        check_tracking_uri(uri)


@pytest.mark.parametrize("parts", [(), ("inputs",), ("inputs", "outputs")])
def test_a_users_own_model_needs_the_signature_that_the_catalog_needs(parts, tmp_path):
    from mlflow.exceptions import MlflowException
    from mlflow.models import Model, ModelSignature
    from mlflow.store._unity_catalog.registry.rest_store import UcModelRegistryStore
    from mlflow.types import ColSpec, Schema

    signature = ModelSignature(**dict.fromkeys(parts, Schema([ColSpec("string")]))) if parts else None
    Model(flavors={"own": {}}, signature=signature).save(tmp_path / "MLmodel")
    assert mlflow_model_problem(tmp_path) is None
    problem = mlflow_model_problem(tmp_path, needs_signature=True)
    if "outputs" in parts:
        UcModelRegistryStore._validate_model_signature(None, str(tmp_path))
        assert problem is None
    else:
        with pytest.raises(MlflowException, match="signature"):
            UcModelRegistryStore._validate_model_signature(None, str(tmp_path))
        assert "signature with inputs and outputs" in problem
