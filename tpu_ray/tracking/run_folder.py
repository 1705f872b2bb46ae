"""The folder that holds a run's events, log and summary."""

import dataclasses
import json
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import Enum
from functools import partial
from pathlib import Path
from typing import Any

from tpu_ray.core.errors import InputError
from tpu_ray.core.files import link_or_copy, write_file
from tpu_ray.core.redaction import redact
from tpu_ray.core.text import plain
from tpu_ray.core.write_queue import WriteQueue
from tpu_ray.tracking.files import FORMAT_VERSION, LineFile, ReservedFile, check_version
from tpu_ray.tracking.launch import EVENTS, LOG, SUMMARY, Launch, launches

MLFLOW_STATUS = {"finished": "FINISHED", "failed": "FAILED", "interrupted": "KILLED"}

_SUMMARY_ROOM_BYTES = 2**18

logger = logging.getLogger(__name__)


class RunFolder:
    """Make one per run: each instance is a new launch. Once made, it never raises because of the disk."""

    def __init__(self, path: Path) -> None:
        self.path = Path(path).resolve()
        self.status: str | None = None  # from the `run_ended` event
        try:
            if any(launch.kept_copy(SUMMARY).exists() for launch in launches(self.path)):
                # Were this run killed, the last one's summary would pass for its own.
                (self.path / SUMMARY).unlink(missing_ok=True)
            self.launch = Launch.begin(self.path)
            self._summary_room = ReservedFile(self.launch.path / "summary.reserved", _SUMMARY_ROOM_BYTES)
        except OSError as error:
            raise InputError(f"Can't write to the run folder {self.path}: {error.strerror}.") from None
        self._events = LineFile(self.path / EVENTS)
        self._log = LineFile(self.path / LOG)
        self._warned = False
        self.writes = WriteQueue("tpu-ray-run-folder")

    def emit(self, event: str, **fields: Any) -> None:
        """Appends one event. A replayed event may bring its own `time`."""
        line = {"event": event, "time": time.time(), **_as_record(fields)}
        line.update(version=FORMAT_VERSION, launch=self.launch.number)
        if event == "run_ended":
            self.status = line.get("status")
        self._put(partial(self._events.append, json.dumps(line)))

    def write_summary(self, summary: Mapping[str, Any]) -> None:
        """Returns once it is written, which a full disk does not prevent."""
        text = json.dumps({**_as_record(summary), "version": FORMAT_VERSION}, indent=2) + "\n"
        with self._surviving_the_disk():
            try:
                self._write(SUMMARY, text)
            except OSError:
                self._summary_room.write_as(self.path / SUMMARY, text)
                with suppress(OSError):
                    link_or_copy(str(self.path / SUMMARY), str(self.launch.kept_copy(SUMMARY)))
                raise
            self._summary_room.release()

    def write_text(self, name: str, text: str) -> None:
        if not is_inside(name):
            raise ValueError(f"{name!r} is not a name inside the run folder")
        self._put(partial(self._write, name, redact(text)))

    def in_turn(self, write: Callable[..., None], *args: Any) -> None:
        """A write of the caller's own, after those so far and before any later event."""
        self._put(partial(write, *args))

    def log(self, text: str) -> None:
        """Appends to run.log."""
        self._put(partial(self._log.append, redact(plain(text))))

    def flush(self) -> bool:
        """Writes what a full disk refused earlier. False if events are still missing from the disk."""
        self.writes.drain()
        with self._surviving_the_disk():
            self._log.flush()
        with self._surviving_the_disk():
            self._events.flush()
            return not self.writes.dropped
        return False

    @contextmanager
    def capture_logs(self) -> Iterator[None]:
        """Sends Python's logging, from INFO up, and its warnings to run.log."""
        root, handler = logging.getLogger(), _LogHandler(self)
        level = root.level
        root.addHandler(handler)
        root.setLevel(min(level, logging.INFO))
        logging.captureWarnings(True)
        try:
            yield
        finally:
            logging.captureWarnings(False)
            root.setLevel(level)
            root.removeHandler(handler)

    def _write(self, name: str, text: str) -> None:
        write_file(self.path / name, text)
        write_file(self.launch.kept_copy(name), text)

    def _put(self, write: Callable[[], None]) -> None:
        self.writes.put(self._surviving_the_disk()(write))

    @contextmanager
    def _surviving_the_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if not self._warned:
                self._warned = True  # first, because the warning is itself written to the folder
                logger.warning(
                    "Can't write to %s (%s). The run goes on, but its record may be incomplete.",
                    self.path,
                    error.strerror,
                )


class _LogHandler(logging.Handler):
    """Sends log records to the run folder's log."""

    def __init__(self, folder: RunFolder) -> None:
        super().__init__()
        self._folder = folder
        self.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))

    def emit(self, record: logging.LogRecord) -> None:
        try:
            text = self.format(record)
        except Exception:  # `handleError` would print the arguments to the terminal, unredacted
            text = f"{record.levelname} {record.name}: a malformed log call at {record.pathname}:{record.lineno}"
        self._folder.log(text)


def is_inside(name: str) -> bool:
    return bool(Path(name).parts) and not Path(name).is_absolute() and ".." not in Path(name).parts


def events_from(path: Path, offset: int) -> Iterator[tuple[dict[str, Any], int]]:
    """Each event from a byte offset on, with the offset just after it. Torn lines are skipped."""
    if not path.exists():
        return
    with path.open("rb") as file:
        file.seek(offset)
        for line in file:
            offset += len(line)
            try:
                event = json.loads(line)
            except ValueError:
                if not line.endswith(b"\n"):
                    return  # still being written: reading on would skip it for good
                continue
            if isinstance(event, dict) and "event" in event:
                check_version(event, path)
                yield event, offset


def _as_record(fields: Mapping[str, Any]) -> dict[str, Any]:
    record: dict[str, Any] = _as_json(fields)
    status = fields.get("status")
    if isinstance(status, str) and status in MLFLOW_STATUS:
        record["status"] = status  # true even if some variable's value happens to be the same word
    return record


def _as_json(value: Any) -> Any:
    """Redacted, and within strict JSON, which has no NaN or infinity."""
    if isinstance(value, Enum):
        return _as_json(value.value)
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if value is None or isinstance(value, int):
        return value
    if isinstance(value, str):
        return redact(value)
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        return [_as_json(item) for item in value]
    if dataclasses.is_dataclass(value):
        return {field.name: _as_json(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if hasattr(value, "tolist"):  # NumPy
        return _as_json(value.tolist())
    return redact(str(value))
