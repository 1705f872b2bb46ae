import shlex

import pytest

from tests.records import recorded_run_id
from tpu_ray.core.errors import InputError
from tpu_ray.tracking.mlflow.sync import deliver
from tpu_ray.tracking.mlflow.tracker import Tracker
from tpu_ray.tracking.mlflow.uri import check_tracking_uri, resolve_tracking_uri
from tpu_ray.tracking.run_folder import RunFolder

pytestmark = pytest.mark.usefixtures("clean_surroundings")


@pytest.mark.parametrize(
    ("uri", "advice"),
    [
        ("localhost:5000", "no such kind"),
        ("me:hunter2@localhost:5000", "no such kind"),
        ("htp://me:hunter2@localhost", "no such kind"),
        ("http://", "HOST"),
        ("http://localhost:port", "PORT"),
        ("http://me:hunter2/x@localhost", "percent-encoded"),
        ("http://localhost/?token=hunter2", "HOST"),
        ("http://local\x1bhost", "control character"),
        ("sqlite://mlflow.db", "name a file"),
        ("sqlite:///:memory:", "name a file"),
        ("sqlite:///.", "is a folder"),
        ("sqlite:///notes.txt", "not a SQLite database"),
        ("sqlite:///notes.txt/mlflow.db", "not a folder"),
        ("./mlflow.db", "sqlite:////"),
        ("file://data/mlruns", "three slashes"),
        ("postgresql+nothing://me:hunter2@localhost/db", "DRIVER"),
        ("mssql+pymssql://me:hunter2@localhost/db", "not installed"),
    ],
)
def test_a_bad_uri_is_refused_with_advice_and_without_its_password(tmp_path, uri, advice):
    (tmp_path / "notes.txt").write_text("notes")
    with pytest.raises(InputError, match=advice) as error:
        check_tracking_uri(uri)
    assert "hunter2" not in str(error.value)


def test_the_default_is_the_variable_and_then_sqlite_here(tmp_path, monkeypatch):
    assert resolve_tracking_uri(None) == f"sqlite:///{tmp_path}/mlflow.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "http://127.0.0.1:1/")
    assert resolve_tracking_uri(None) == "http://127.0.0.1:1"
    assert resolve_tracking_uri("./store") == f"file://{tmp_path}/store"
    assert list(tmp_path.iterdir()) == []


def test_where_is_safe_to_paste_and_to_share(tmp_path):
    def where(uri):
        return Tracker(RunFolder(tmp_path / "run"), tracking_uri=uri, experiment="e", run_name="r").where()

    command = where("sqlite:///it's $here/m.db").splitlines()[0]
    assert shlex.split(command) == ["mlflow", "ui", "--backend-store-uri", f"sqlite:///{tmp_path}/it's $here/m.db"]
    assert where("http://me:pw@127.0.0.1:1/mlflow") == "http://127.0.0.1:1/mlflow"


@pytest.mark.parametrize("bad", [{"experiment": " "}, {"experiment": "e" * 501}, {"run_key": "it's"}])
def test_names_that_mlflow_would_never_take_are_refused(tmp_path, bad):
    with pytest.raises(InputError, match="MLflow"):
        Tracker(RunFolder(tmp_path), **{"tracking_uri": None, "experiment": "e", "run_name": "r", **bad})


def test_a_folder_that_was_never_tracked(tmp_path):
    assert recorded_run_id(tmp_path) is None
    with pytest.raises(InputError, match="not the folder of a tracked run"):
        deliver(tmp_path, None)
