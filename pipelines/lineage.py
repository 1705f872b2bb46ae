"""Which run this is: a new one, or the continuation of one whose checkpoints or folder are given."""

import json
import uuid
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from pipelines.config import Config
from tpu_ray.app import (
    FORMAT_VERSION,
    CheckpointStore,
    Claim,
    RunFolder,
    check_version,
    examine,
    saved_settings,
    storable,
)
from tpu_ray.core import InputError
from tpu_ray.core.files import is_remote, write_file

CORPUS_SETTING, ORDER_SETTING = "the corpus's hash", "the order of the corpus's windows"

_FILE = "run.json"


@dataclass
class Lineage:
    """A run's key and checkpoint folder, and the earlier run folder that it continues, if any."""

    checkpoint_dir: str
    dir_was_given: bool
    resuming: bool
    earlier: Path | None = None
    run_key: str = field(default_factory=lambda: uuid.uuid4().hex)
    """Names the run in MLflow and in the checkpoint folder."""
    settled: bool = True
    """False while the checkpoint folder may yet show, on the hosts, that this continues an earlier run."""
    may_change: tuple[str, ...] = ()

    @classmethod
    def of(cls, config: Config, run_dir: Path, run_dir_was_given: bool) -> "Lineage":
        """Takes the slice from a resumed run folder, if the config names none."""
        given = None if config.checkpoint.dir is None else CheckpointStore(config.checkpoint.dir).location
        own = str(run_dir.resolve() / "checkpoints")
        may_change = tuple(config.resume_allow)
        if config.resume in (None, "auto"):
            if config.resume and not given and not run_dir_was_given:
                raise InputError("resume=auto continues from checkpoint.dir, so set that too.")
            return cls(given or own, bool(given), bool(config.resume), settled=not config.resume, may_change=may_change)
        earlier = Path(config.resume).expanduser().resolve()
        stored = _read(earlier)
        config.slice = config.slice or stored["slice"]
        theirs = stored["checkpoint_dir"]
        if theirs is None:
            raise InputError(f"The run in {earlier} kept no checkpoints, so it can't be resumed.")
        location = given or (theirs if is_remote(theirs) else str(earlier / theirs))
        return cls(location, True, True, earlier, stored["run_key"], may_change=may_change)

    def claim(self, settings: dict[str, Any], steps: int) -> Claim:
        of_data = {CORPUS_SETTING: "data.path", ORDER_SETTING: "train.epochs"}
        claim = Claim(self.run_key, storable(settings), steps, "never", self.may_change, of_data)
        return replace(claim, resume="this run" if self.earlier else "if possible") if self.resuming else claim

    def earlier_corpus(self) -> str | None:
        """The hash of the corpus that a resume has to go on with, if the driver can see the folder."""
        if not self.resuming or {"data", "data.path"} & set(self.may_change):
            return None
        return saved_settings(self.checkpoint_dir).get(CORPUS_SETTING)

    def look_ahead(self, settings: dict[str, Any], steps: int) -> None:
        """Refuses now what the hosts would refuse later, if the driver can see the folder."""
        if identity := examine(self.checkpoint_dir, self.claim(settings, steps)):
            self.run_key, self.settled = identity["run_key"], True

    def save(self, folder: RunFolder, slice_name: str, *, keeps_checkpoints: bool = True) -> None:
        location = Path(self.checkpoint_dir)
        # Relative, so that a run folder can be moved with its checkpoints in it.
        stored = str(location.relative_to(folder.path)) if location.is_relative_to(folder.path) else self.checkpoint_dir
        content = {
            "run_key": self.run_key,
            "slice": slice_name,
            "checkpoint_dir": stored if keeps_checkpoints else None,
        }
        # Not redacted: a variable's value may well be part of this path.
        with suppress(OSError):
            write_file(folder.path / _FILE, json.dumps({"version": FORMAT_VERSION, **content}, indent=2) + "\n")


def _read(folder: Path) -> dict[str, Any]:
    try:
        stored = json.loads((folder / _FILE).read_bytes())
        check_version(stored, folder / _FILE)
        return {key: stored[key] for key in ("run_key", "slice", "checkpoint_dir")}
    except (OSError, json.JSONDecodeError, KeyError):
        raise InputError(
            f"{folder} is not the folder of a training run that got as far as training. "
            "To continue from a checkpoint folder, give it as checkpoint.dir, with resume=auto."
        ) from None
