"""What `tpu-ray sync` does with the folder of a run that has ended."""

from pathlib import Path

from tpu_ray.core.errors import InputError
from tpu_ray.tracking.mlflow.cursor import load_cursor, tracked_launches
from tpu_ray.tracking.mlflow.uploader_process import UploaderProcess, warn_undelivered
from tpu_ray.tracking.mlflow.uri import hide_password, resolve_tracking_uri, with_password


def deliver(path: Path, tracking_uri: str | None = None, *, flush_timeout_s: float = 30) -> bool:
    """Sends what an ended run's folder still owes, by default to the store that the run used."""
    tracked = tracked_launches(Path(path))
    if not tracked:
        raise InputError(f"{path} is not the folder of a tracked run: it has no launches/*/mlflow.json.")
    given = resolve_tracking_uri(tracking_uri) if tracking_uri else None
    complete = True
    for launch, stale in tracked:
        cursor = load_cursor(launch) or stale  # a later launch takes along those that it resumed
        if cursor.delivered and (given is None or hide_password(given) == cursor.store):
            continue
        uri = given or with_password(cursor.store)
        if not UploaderProcess(launch, uri, flush_timeout_s, live=False).finish():
            warn_undelivered(launch, uri)
            complete = False
    return complete


def registered_models(path: Path) -> list[str]:
    """The URIs of what the folder's launches have registered, oldest first."""
    return list(dict.fromkeys(cursor.model_uri for _, cursor in tracked_launches(Path(path))[::-1] if cursor.model_uri))
