"""Uploads a launch's files. Only the courier imports this."""

import shutil
import tempfile
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path, PurePosixPath

from tpu_ray.tracking.files import SLOWEST_UPLOAD_BYTES_PER_S
from tpu_ray.tracking.launch import LOG, Launch
from tpu_ray.tracking.run_folder import is_inside
from tpu_ray.tracking.run_writer import RunWriter


def upload(
    writer: RunWriter, launch: Launch, name: str, *, started_ms: int, newest: bool, allow: Callable[[float], None]
) -> bool:
    """False if the folder has no such file. `allow` is told how many seconds the upload may take.

    The run's top level shows its newest launch. Every launch also keeps its log and texts under launches/.
    """
    if not is_inside(name):
        return False
    kept = launch.kept_copy(name).is_file()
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
        allow(len(places) * sum(path.stat().st_size for path in files) / SLOWEST_UPLOAD_BYTES_PER_S)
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
