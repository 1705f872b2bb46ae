"""What a launch owes to MLflow, and how much of it has arrived."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from tpu_ray.core.files import write_file
from tpu_ray.tracking.files import FORMAT_VERSION, check_version
from tpu_ray.tracking.launch import EVENTS, Launch, launches


@dataclass
class Cursor:
    """The record, in a launch's folder, of what has reached MLflow."""

    store: str  # the tracking URI, its password hidden
    experiment: str
    run_name: str
    run_key: str
    started_ms: int  # also arguments the launches of one run
    continues: str | None = None  # the run that was asked for; `run_id` is the one that the store confirmed
    earlier: tuple[str, int, int] | None = None  # the resumed launch: relative folder, number, `started_ms`
    run_id: str | None = None
    experiment_id: str | None = None
    offset: int = 0  # in events.jsonl
    artifacts: list[str] = field(default_factory=list)  # named by events, and not yet uploaded
    model: dict[str, Any] | None = None  # asked for by an event, and not yet registered
    model_uri: str | None = None
    status: str | None = None
    last_event_ms: int | None = None
    names: dict[str, str] = field(default_factory=dict)  # as `Batch` has them
    superseded: tuple[int, int] | None = None
    delivered: bool = False
    problem: str | None = None

    def rewind(self, launch: Launch) -> None:
        self.offset = launch.start_of(EVENTS) or 0
        self.artifacts, self.status, self.delivered = [], None, False
        self.model = self.model_uri = None

    def follow(self, launch: Launch, earlier: Launch, its_cursor: "Cursor") -> None:
        self.earlier = (os.path.relpath(earlier.folder, launch.folder), earlier.number, its_cursor.started_ms)

    def save(self, launch: Launch) -> None:
        write_file(cursor_file(launch), json.dumps({"version": FORMAT_VERSION, **asdict(self)}, indent=2) + "\n")

    def try_save(self, launch: Launch) -> None:
        with suppress(OSError):  # a stale cursor only means that some events are offered again
            if launch.path.exists():  # never bring back a folder that the user has deleted
                self.save(launch)


def cursor_file(launch: Launch) -> Path:
    return launch.path / "mlflow.json"


def load_cursor(launch: Launch) -> Cursor | None:
    """None if the launch was not tracked, or a power cut took the file."""
    try:
        stored = json.loads(cursor_file(launch).read_bytes())
    except (OSError, ValueError):
        return None
    check_version(stored, cursor_file(launch))
    return Cursor(**{name: value for name, value in stored.items() if name in Cursor.__dataclass_fields__})


def tracked_launches(folder: Path) -> list[tuple[Launch, Cursor]]:
    """Newest first."""
    return [(launch, cursor) for launch in launches(folder.resolve())[::-1] if (cursor := load_cursor(launch))]


def lineage(launch: Launch) -> list[tuple[Launch, Cursor]]:
    """This launch, the one that it resumed, and so on, as far as their folders still exist."""
    found = []
    cursor = load_cursor(launch)
    while cursor:
        found.append((launch, cursor))
        if not cursor.earlier:
            break
        folder, number, started_ms = cursor.earlier
        launch = Launch((launch.folder / folder).resolve(), number)
        cursor = load_cursor(launch)
        if cursor and cursor.started_ms != started_ms:  # deleted, and the path reused by another run
            break
    return found
