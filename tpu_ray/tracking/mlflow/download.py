"""Fetches a registered model. MLflow is imported only in a child process."""

import json
import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tpu_ray.core.errors import InputError
from tpu_ray.core.files import is_remote, locate
from tpu_ray.core.redaction import redact
from tpu_ray.tracking.mlflow.uploader_process import mlflow_environment
from tpu_ray.tracking.mlflow.uri import (
    hide_password,
    registry_copies_models,
    resolve_tracking_uri,
    sqlite_file,
    with_password,
)

DOWNLOAD_TIMEOUT_S = 3600
_REQUEST_TIMEOUT_S = 20

_URI = re.compile(r"models:/(?P<name>[^/:@]+)(?:/(?P<version>[0-9]{1,9}|latest)|@(?P<alias>[\w-]+))/?")
_START = "import sys; sys.path.append(sys.argv[1]); from tpu_ray.tracking.mlflow.download import _child; _child()"
_ARGUMENTS = "TPU_RAY_DOWNLOAD_ARGUMENTS"  # Not arguments, which anyone can read: the URI may hold a password.
_MAX_LISTED = 10


@dataclass(frozen=True)
class FetchedModel:
    """Where a model's files are."""

    location: str
    """For this machine: a folder, or a gs:// URL."""
    kept_at: str
    """For good: the same, or the place in MLflow's artifact store from which they were copied."""


def model_name(model: str) -> str:
    return match["name"] if (match := _URI.fullmatch(model)) else "model"


def fetch_model(model: str, tracking_uri: str | None, scratch: Path) -> FetchedModel:
    """A folder, and a model that was registered by its location, stay where they are."""
    if not (match := _URI.fullmatch(model)):
        if is_remote(model) or (model and os.path.isdir(os.path.expanduser(model))):
            folder = locate(model, "The model") if is_remote(model) else os.path.realpath(os.path.expanduser(model))
            return FetchedModel(folder, folder)
        raise InputError(
            f"{redact(model)!r} is neither a registered model nor a folder. "
            "Write models:/NAME/VERSION, models:/NAME/latest or models:/NAME@ALIAS."
        )
    uri = with_password(tracking_uri) if tracking_uri else resolve_tracking_uri(None)
    local = Path(unquote(urlsplit(uri).path)) if uri.startswith("file:") else sqlite_file(uri)
    if local and not local.exists():  # MLflow would create it.
        raise InputError(f"There is no MLflow store at {local}. Give the run's own with --tracking-uri.")
    arguments = json.dumps({"uri": uri, "folder": str(scratch / "model"), **match.groupdict()})
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-c", _START, str(Path(__file__).parents[3])],
            env={**mlflow_environment(_REQUEST_TIMEOUT_S), _ARGUMENTS: arguments},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=DOWNLOAD_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        raise InputError(f"{model} had not arrived from {hide_password(uri)} after {DOWNLOAD_TIMEOUT_S} s.") from None
    if child.returncode:
        reason = child.stderr.strip().rpartition("\n")[2] or f"the download ended with status {child.returncode}"
        raise InputError(redact(f"{model} can't be fetched from {hide_password(uri)}: {reason}"))
    return FetchedModel(*json.loads(child.stdout.splitlines()[-1]))


def _child() -> None:
    arguments = json.loads(os.environ.pop(_ARGUMENTS))
    try:
        print("\n" + json.dumps(_download(**arguments)), flush=True)
    except Exception as error:  # Stores and their drivers share no base class.
        print(" ".join(str(error).split())[:1000] or type(error).__name__, file=sys.stderr, flush=True)
        os._exit(1)
    os._exit(0)


def _download(uri: str, folder: str, name: str, version: str | None, alias: str | None) -> tuple[str, str]:
    from mlflow.artifacts import download_artifacts
    from mlflow.exceptions import MlflowException

    from tpu_ray.tracking.mlflow.store import connect
    from tpu_ray.tracking.mlflow.versions import LOCATION_TAG, ready_versions, version_tag

    client = connect(uri)
    try:
        client.get_registered_model(name)
    except MlflowException as error:
        if error.error_code != "RESOURCE_DOES_NOT_EXIST":
            raise
        names = [model.name for model in client.search_registered_models(max_results=_MAX_LISTED)]
        raise InputError(f"it has no model called {name!r}. Its models: {', '.join(names) or 'none'}.") from None
    if alias:
        found = client.get_model_version_by_alias(name, alias)
    else:
        newest = max((int(own.version) for own in ready_versions(client, name)), default=1)
        if (number := newest if version == "latest" else int(version or 0)) > newest:
            raise InputError(f"the newest version of {name} is {newest}.")
        found = client.get_model_version(name, str(number))
    if location := found.tags.get(version_tag(client, LOCATION_TAG)):
        if not (is_remote(location) or os.path.isdir(location)):
            raise InputError(f"it was registered by its location, {location}, and this machine has no such folder.")
        return location, location
    download_artifacts(f"models:/{name}/{found.version}", dst_path=folder)
    if registry_copies_models(uri):  # Only the registry may read its own storage.
        return folder, f"models:/{name}/{found.version}"
    kept_at = client.get_model_version_download_uri(name, found.version)
    return folder, unquote(urlsplit(kept_at).path) if kept_at.startswith("file:") else kept_at
