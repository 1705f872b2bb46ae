"""Opens an MLflow store, and finds or makes the run. Only the uploader imports this."""

import os
from collections.abc import Sequence
from itertools import count
from pathlib import Path
from urllib.parse import unquote, urlsplit

from filelock import FileLock
from mlflow import MlflowClient
from mlflow.entities import Run, ViewType
from mlflow.exceptions import MlflowException
from mlflow.utils.databricks_utils import get_databricks_host_creds
from mlflow.utils.rest_utils import http_request_safe

from tpu_ray.core.files import replacing
from tpu_ray.tracking.mlflow.cursor import Cursor
from tpu_ray.tracking.mlflow.uri import is_databricks, is_http, sqlite_file, sqlite_uri, without_login

KEY_TAG = "tpu_ray.run_key"
CONTINUES_TAG = "tpu_ray.continues"

CREATE_STORE_TIMEOUT_S = 120
# Without it, the UI takes an experiment to be about traces and agents.
_FOR_TRAINING = {"mlflow.experimentKind": "custom_model_development"}


def prepare(uri: str) -> None:
    """Creates a missing SQLite store aside and moves it in whole: half a migration would ruin it for good."""
    database = sqlite_file(uri)
    if database is None or _has_content(database):
        return
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    database.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(database.with_name(f"{database.name}.lock"), timeout=CREATE_STORE_TIMEOUT_S):
        if _has_content(database):
            return
        with replacing(database, concurrent=True) as draft:
            SqlAlchemyStore(sqlite_uri(draft), _artifact_root(database)).engine.dispose()


def connect(uri: str) -> MlflowClient:
    if is_http(uri) and (parts := urlsplit(uri)).username:
        # MLflow quotes its URI in errors, so it never gets one with a password.
        os.environ["MLFLOW_TRACKING_USERNAME"] = unquote(parts.username)
        if parts.password:
            os.environ["MLFLOW_TRACKING_PASSWORD"] = unquote(parts.password)
        uri = without_login(uri)
    os.environ["MLFLOW_TRACKING_URI"] = uri  # any part of MLflow that ignores the client would create ./mlflow.db
    return MlflowClient(uri)


def fetch_run(client: MlflowClient, run_id: str) -> Run | None:
    """None if the store has no such run, or it was deleted."""
    try:
        run = client.get_run(run_id)
    except MlflowException as error:
        if error.error_code in ("RESOURCE_DOES_NOT_EXIST", "INVALID_PARAMETER_VALUE"):
            return None
        raise
    return run if run.info.lifecycle_stage == "active" else None


def find_or_create_run(client: MlflowClient, uri: str, cursors: Sequence[Cursor]) -> Run:
    """The one run for these launches, newest first."""
    known = list(dict.fromkeys(name for cursor in cursors for name in (cursor.run_id, cursor.continues) if name))
    for run_id in known:
        if run := fetch_run(client, run_id):
            return run
    newest = cursors[0]
    experiment_id = _experiment_id(client, uri, _full_name(uri, newest.experiment))
    earlier = {cursor.experiment for cursor in cursors} - {newest.experiment}
    others = (client.get_experiment_by_name(_full_name(uri, name)) for name in earlier)
    experiments = [experiment_id, *(other.experiment_id for other in others if other)]
    # This also finds a run whose creation was answered too late.
    for key in dict.fromkeys(cursor.run_key for cursor in cursors):
        for found in client.search_runs(experiments, f"tags.`{KEY_TAG}` = '{key}'", ViewType.ALL):
            if run := fetch_run(client, found.info.run_id):
                return run
            known.append(found.info.run_id)
    tags = {KEY_TAG: newest.run_key} | ({CONTINUES_TAG: known[0]} if known else {})
    return client.create_run(experiment_id, cursors[-1].started_ms, tags, newest.run_name)


def _full_name(uri: str, experiment: str) -> str:
    """Databricks takes only a path in the workspace, so any other name goes in the user's own folder."""
    if not is_databricks(uri) or experiment.startswith("/"):
        return experiment
    me = http_request_safe(get_databricks_host_creds(uri), "/api/2.0/preview/scim/v2/Me", "GET").json()
    return f"/Users/{me['userName']}/{experiment}"


def _experiment_id(client: MlflowClient, uri: str, name: str) -> str:
    """A deleted experiment keeps its name and takes no runs, so NAME-2 stands in for it."""
    names = (name if number == 1 else f"{name}-{number}" for number in count(1))
    while experiment := client.get_experiment_by_name(candidate := next(names)):
        if experiment.lifecycle_stage == "active":
            return str(experiment.experiment_id)
    database = sqlite_file(uri)
    # If another run creates it first, this fails and the next attempt finds it.
    return str(client.create_experiment(candidate, _artifact_root(database) if database else None, _FOR_TRAINING))


def _artifact_root(database: Path) -> str:
    return (database.parent / "mlartifacts").as_uri()


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0
