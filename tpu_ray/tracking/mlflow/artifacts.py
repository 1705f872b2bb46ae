"""Uploads a launch's files, and registers its model. Only the uploader imports this."""

import shutil
import tempfile
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import LoggedModel, LoggedModelOutput, LoggedModelStatus, Run
from mlflow.exceptions import MlflowException
from mlflow.models import Model, ModelSignature
from mlflow.types.schema import AnyType, ColSpec, Schema

from tpu_ray.core.files import tree_bytes
from tpu_ray.tracking.files import SLOWEST_UPLOAD_BYTES_PER_S
from tpu_ray.tracking.launch import LOG, Launch
from tpu_ray.tracking.mlflow.run_writer import RunWriter
from tpu_ray.tracking.mlflow.uri import is_databricks, registry_copies_models, uses_unity_catalog
from tpu_ray.tracking.mlflow.versions import DIGEST_TAG, LOCATION_TAG, all_pages, ready_versions, version_tag
from tpu_ray.tracking.run_folder import is_inside

_MLMODEL = "MLmodel"
_SLOWEST_REQUEST_S = 0.5


def upload(
    writer: RunWriter, launch: Launch, name: str, *, started_ms: int, newest: bool, allow: Callable[[float], None]
) -> bool:
    """False if the folder has no such file. `allow` is told how many seconds the upload may take.

    The run's top level shows its newest launch. Every launch also keeps its log and texts under launches/.
    """
    if not is_inside(name):
        return False
    kept = launch.kept_copy(name).exists()
    source = launch.kept_copy(name) if kept else launch.folder / name
    if not source.exists():
        return False
    started = datetime.fromtimestamp(started_ms / 1000, UTC)
    places = [PurePosixPath()] if newest else []
    if kept or name == LOG or not newest:
        places.insert(0, PurePosixPath("launches", f"{started:%Y-%m-%d_%H-%M-%S}.{started_ms % 1000:03}"))
    with tempfile.TemporaryDirectory() as aside:
        if name == LOG:
            source = _own_part_of_log(launch, Path(aside))
        files = [path for path in source.rglob("*") if path.is_file()] if source.is_dir() else [source]
        each_s = [_SLOWEST_REQUEST_S + path.stat().st_size / SLOWEST_UPLOAD_BYTES_PER_S for path in files]
        allow(len(places) * (sum(each_s) - _SLOWEST_REQUEST_S))
        for place in places:
            if source.is_dir():
                writer.client.log_artifacts(writer.run_id, str(source), str(place / name))
            else:
                parent = (place / name).parent
                writer.client.log_artifact(writer.run_id, str(source), str(parent) if parent.parts else None)
    return True


def _own_part_of_log(launch: Launch, aside: Path) -> Path:
    """A copy, which also keeps the file from growing while it is sent."""
    start = launch.start_of(LOG) or 0
    end = Launch(launch.folder, launch.number + 1).start_of(LOG)
    with (launch.folder / LOG).open("rb") as log, (aside / LOG).open("wb") as copy:
        log.seek(start)
        shutil.copyfileobj(log, copy)
        if end is not None:
            copy.truncate(min(copy.tell(), max(end - start, 0)))
    return aside / LOG


def register(writer: RunWriter, folder: Path, order: dict[str, Any], allow: Callable[[float], None]) -> str:
    """Gives the version's URI. Safe to repeat: one state of one run is logged once, and is one version of a name."""
    client, run, name, tags = writer.client, writer.fetch(), order["name"], {DIGEST_TAG: order["digest"]}
    try:
        client.create_registered_model(name)
    except MlflowException as error:
        if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
            raise
    for own in (version.version for version in ready_versions(client, name) if version.run_id == writer.run_id):
        if client.get_model_version(name, own).tags.get(version_tag(client, DIGEST_TAG)) == order["digest"]:
            return f"models:/{name}/{own}"

    if not (location := order.get("location")):
        return _register_upload(client, run, folder, order, tags, allow)
    tags[LOCATION_TAG] = location
    if not registry_copies_models(client.tracking_uri):
        try:
            return f"models:/{name}/{client.create_model_version(name, location, writer.run_id, tags).version}"
        except MlflowException as error:
            if error.error_code != "INVALID_PARAMETER_VALUE":  # A server takes no local path as a source.
                raise
    # The registry gets a note instead, and the tag says where the model is.
    with tempfile.TemporaryDirectory() as note:
        Path(note, "location.txt").write_text(f"{location}\n")
        return _register_upload(client, run, Path(note), order, tags, allow)


def _register_upload(
    client: MlflowClient,
    run: Run,
    folder: Path,
    order: dict[str, Any],
    tags: dict[str, str],
    allow: Callable[[float], None],
) -> str:
    model, name, run_id = _logged_model(client, run, tags), order["name"], run.info.run_id
    # A registry that keeps a copy has the client download the logged model, and upload it again.
    allow((3 if registry_copies_models(client.tracking_uri) else 1) * tree_bytes(folder) / SLOWEST_UPLOAD_BYTES_PER_S)
    if model.status != LoggedModelStatus.READY:
        _upload(client, model, folder)
        if model.model_id not in [output.model_id for output in (run.outputs.model_outputs if run.outputs else [])]:
            client.log_outputs(run_id, [LoggedModelOutput(model.model_id, order["step"])])
        client.finalize_logged_model(model.model_id, "READY")
    tags = {version_tag(client, key): value for key, value in tags.items()}
    version = client.create_model_version(name, f"models:/{model.model_id}", run_id, tags, model_id=model.model_id)
    return f"models:/{name}/{version.version}"


def _logged_model(client: MlflowClient, run: Run, tags: dict[str, str]) -> LoggedModel:
    experiment_id, run_id = run.info.experiment_id, run.info.run_id
    # Databricks can't search by the run.
    search = "name = 'model'" if is_databricks(client.tracking_uri) else f"source_run_id = '{run_id}'"
    for model in all_pages(partial(client.search_logged_models, [experiment_id], search)):
        if model.source_run_id == run_id and model.tags.items() >= tags.items():
            return model
    return client.create_logged_model(experiment_id, "model", run_id, tags)


def _upload(client: MlflowClient, model: LoggedModel, folder: Path) -> None:
    """Files with no MLmodel get one with no flavor. Either way, it is made to say where it belongs."""
    described = Model.load(folder / _MLMODEL) if (folder / _MLMODEL).exists() else Model()
    if not described.flavors and uses_unity_catalog(client.tracking_uri):  # It takes nothing without a signature.
        anything = Schema([ColSpec(AnyType())])
        described.signature = ModelSignature(anything, anything)
    described.run_id, described.model_id = model.source_run_id, model.model_id
    described.artifact_path, described.model_size_bytes = model.artifact_location, tree_bytes(folder)
    client.log_model_artifacts(model.model_id, str(folder))
    with tempfile.TemporaryDirectory() as aside:
        described.save(Path(aside, _MLMODEL))
        client.log_model_artifacts(model.model_id, aside)
