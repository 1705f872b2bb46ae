"""Which checkpoints a folder holds, and whose they are. A framework writes the arrays.

run.json                    the run that owns the folder
writer.json                 the launch of that run that may write now
step-00000100/state/        the framework's files
step-00000100/commit.json   written last; without it the step does not exist
history/00000100.json       the metrics since the save before; never pruned
"""

import json
import logging
import re
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from tpu_ray.core.errors import InputError, newer_format
from tpu_ray.core.files import Folder, describe_error
from tpu_ray.core.settings import setting

FORMAT_VERSION = 1

_FORMAT = "tpu_ray.checkpoints"
_RUN = "run.json"
_WRITER = "writer.json"
_HISTORY = "history"
_NUMBER = r"([0-9]{8}|[1-9][0-9]{8,})"
_STEP_NAME = re.compile(rf"step-{_NUMBER}")
_HISTORY_NAME = re.compile(rf"{_NUMBER}\.json")
_CONCURRENT_READS = 16
# gcsfs and Orbax read these characters as patterns or as parts of a URL.
_BUCKET_PATH = re.compile(r"gs://[a-z0-9][a-z0-9._-]*(/[^/*?\[\]#]+)*")

_log = logging.getLogger(__name__)


class DamagedCheckpoint(Exception):
    """A step that can't be restored. An older one may be whole."""


class CheckpointStore:
    """One process at a time changes the store. Marks are the exception."""

    def __init__(self, location: str) -> None:
        if not location.strip():
            raise InputError(f"{setting('checkpoint_dir')} is empty. Give a folder or gs://bucket/folder.")
        if "://" in location and not _BUCKET_PATH.fullmatch(location.rstrip("/")):
            raise InputError(
                f"{setting('checkpoint_dir')} is {location!r}. "
                "Give a local folder, or gs://bucket/folder without any of * ? [ ] #."
            )
        self._folder = Folder(location)
        self.location = self._folder.location

    def identity(self) -> dict[str, Any] | None:
        """What the run that owns the folder gave to `claim`."""
        with self._as_input_error():
            if not self._folder.exists(_RUN):
                return None
            try:
                return dict(self._load(_RUN, identity=dict)["identity"])
            except DamagedCheckpoint as error:
                raise InputError(f"{error}. Choose another {setting('checkpoint_dir')}.") from None

    def claim(self, identity: dict[str, Any], *, replace: bool = False) -> None:
        """Makes the folder a fresh run's. `replace` takes it over from a run that never committed a step."""
        with self._as_input_error():
            if self.identity() is None:
                # Anything with one of our names would be pruned or overwritten later.
                if taken := [*map(_step_folder, self._started()), *self._history_files()]:
                    raise InputError(
                        f"{self.location} holds {taken[0]} but no {_RUN}, so it can be neither resumed nor "
                        f"overwritten. Choose another {setting('checkpoint_dir')}."
                    )
            elif steps := self.steps():
                raise self._taken(f"holds another run's checkpoints, up to step {steps[0]}")
            elif replace:
                for name in (*map(_step_folder, self._started()), *self._history_files(), _RUN):
                    self._folder.remove(name)
            try:
                self._folder.write(_RUN, _encode(identity=identity), exclusive=True)
            except FileExistsError:
                raise self._taken("belongs to another run, which has saved nothing so far") from None

    def become_writer(self, token: str) -> None:
        """The newest launch of a run takes over from any that is still alive."""
        self._folder.write(_WRITER, _encode(token=token))

    def require_writer(self, token: str) -> None:
        if not self._folder.exists(_WRITER) or self._load(_WRITER, token=str)["token"] != token:
            raise InputError(f"{self.location} has been emptied, or another launch has taken it over.")

    def state_location(self, step: int) -> str:
        return self._folder.path(_state_folder(step))

    def begin(self, step: int) -> None:
        """Clears whatever an earlier attempt left of this step, committed or not."""
        self._remove(step)

    def commit(self, step: int, record: dict[str, Any], history: list[dict[str, Any]], keep: int) -> None:
        """Call this once every host has finished writing. Keeps `keep` whole steps, counting this one."""
        if keep < 1:
            raise InputError(f"At least 1 checkpoint must be kept, not {keep}.")
        files = self._folder.sizes(_state_folder(step))
        if not files:
            raise FileNotFoundError(f"Nothing was saved in {self.state_location(step)}")
        self._folder.sync(_state_folder(step))
        self._folder.write(_history_file(step), _encode(written_ns=time.time_ns(), entries=history))
        self._folder.write(_commit_file(step), _encode(step=step, record=record, files=files))
        self._prune(below=step, keep=keep - 1)

    def discard(self, step: int) -> None:
        """Frees the space that a failed save took. A step that did get committed stays."""
        if not self._folder.exists(_commit_file(step)):
            self._remove(step)

    def steps(self) -> list[int]:
        """The committed steps, newest first."""
        return [step for step in self._started() if self._folder.exists(_commit_file(step))]

    def record(self, step: int) -> dict[str, Any] | None:
        """Without a look at the step's files. None if there is none to be read."""
        try:
            return dict(self._load(_commit_file(step), record=dict)["record"])
        except (DamagedCheckpoint, FileNotFoundError, IsADirectoryError):
            return None

    def read(self, step: int) -> dict[str, Any]:
        """The step's record, after checking that all its files are there at full size."""
        try:
            commit = self._load(_commit_file(step), step=int, record=dict, files=dict)
        except (FileNotFoundError, IsADirectoryError) as error:
            reason = error.strerror or error
            raise DamagedCheckpoint(f"{self._folder.path(_commit_file(step))} can't be read: {reason}") from error
        if commit["step"] != step:
            raise DamagedCheckpoint(f"{self._folder.path(_step_folder(step))} holds step {commit['step']}")
        found = self._folder.sizes(_state_folder(step))
        for name, size in commit["files"].items():
            if found.get(name) != size:
                problem = f"has {found[name]} bytes, not {size}" if name in found else "is missing"
                raise DamagedCheckpoint(f"{self.state_location(step)}/{name} {problem}")
        return dict(commit["record"])

    def history(self, up_to: int) -> list[dict[str, Any]]:
        """Each step's entry, in order. Of a step that ran twice, the later one."""
        with ThreadPoolExecutor(_CONCURRENT_READS) as pool:
            parts = sorted(filter(None, pool.map(self._history_part, self._history_files())), key=lambda part: part[0])
        entries: dict[int, dict[str, Any]] = {}
        for entry in (entry for _, part in parts for entry in part):
            # An evaluation adds to its step's entry, and may be in a later part.
            earlier = entries.get(entry["step"]) if entry.get("adds") else None
            entries[entry["step"]] = {**earlier, "metrics": earlier["metrics"] | entry["metrics"]} if earlier else entry
        return [entries[step] for step in sorted(entries) if step <= up_to]

    def leave_mark(self, token: str, rank: int) -> None:
        """If every host sees one host's mark, they share the folder."""
        self._folder.write(_mark_file(token, rank), b"")

    def has_mark(self, token: str, rank: int) -> bool:
        return self._folder.exists(_mark_file(token, rank))

    def clear_mark(self, token: str, rank: int) -> None:
        self._folder.remove(_mark_file(token, rank))

    def _prune(self, below: int, keep: int) -> None:
        for step in self._started():
            if step >= below:
                continue
            if keep == 0 or not self._folder.exists(_commit_file(step)):
                self._remove(step)
            elif self._is_whole(step):
                keep -= 1

    def _is_whole(self, step: int) -> bool:
        try:
            self.read(step)
        except DamagedCheckpoint:
            return False
        return True

    def _remove(self, step: int) -> None:
        # In this order, so that a kill in between leaves no committed step with files missing.
        self._folder.remove(_commit_file(step))
        self._folder.remove(_step_folder(step))

    def _numbers(self, pattern: re.Pattern[str], folder: str = "") -> list[int]:
        return sorted({int(match[1]) for name in self._folder.names(folder) if (match := pattern.fullmatch(name))})

    def _started(self) -> list[int]:
        return self._numbers(_STEP_NAME)[::-1]

    def _history_files(self) -> list[str]:
        return [_history_file(step) for step in self._numbers(_HISTORY_NAME, _HISTORY)]

    def _history_part(self, name: str) -> tuple[int, list[dict[str, Any]]] | None:
        try:
            part = self._load(name, written_ns=int, entries=list)
        except DamagedCheckpoint as error:
            _log.warning("%s, so its steps' metrics are left out.", error)
            return None
        return part["written_ns"], part["entries"]

    def _load(self, name: str, **fields: type) -> dict[str, Any]:
        path = self._folder.path(name)
        try:
            content = json.loads(self._folder.read(name))
        except ValueError:
            content = None
        if isinstance(content, dict) and content.get("format") == _FORMAT and isinstance(content.get("version"), int):
            if content["version"] > FORMAT_VERSION:
                raise newer_format(path, content["version"], FORMAT_VERSION)
            if all(isinstance(content.get(field), kind) for field, kind in fields.items()):
                return content
        raise DamagedCheckpoint(f"{path} is damaged, or was not written by tpu_ray")

    def _taken(self, how: str) -> InputError:
        choices = f"Continue it with {setting('resume=True')}, or choose another {setting('checkpoint_dir')}."
        return InputError(f"{self.location} {how}. {choices}")

    @contextmanager
    def _as_input_error(self) -> Iterator[None]:
        try:
            yield
        except InputError:
            raise
        except Exception as error:  # The errors of gcsfs share no base class.
            raise InputError(f"Can't use {self.location} for checkpoints: {describe_error(error)}") from error


def _encode(**fields: Any) -> bytes:
    return json.dumps({"format": _FORMAT, "version": FORMAT_VERSION, **fields}).encode()


def _step_folder(step: int) -> str:
    return f"step-{step:08d}"


def _state_folder(step: int) -> str:
    return f"{_step_folder(step)}/state"


def _commit_file(step: int) -> str:
    return f"{_step_folder(step)}/commit.json"


def _history_file(step: int) -> str:
    return f"{_HISTORY}/{step:08d}.json"


def _mark_file(token: str, rank: int) -> str:
    if not re.fullmatch(r"[\w-]+", token):
        raise ValueError(f"A token has only letters, digits, '_' and '-', unlike {token!r}")
    return f"mark-{token}@{rank}"
