"""The driver's side of saving and restoring. The folder may be out of its sight, so host 0 acts for it."""

import uuid
from collections.abc import Callable
from enum import Enum, auto
from typing import Any, TypeVar

from tpu_ray.checkpoint import writer
from tpu_ray.checkpoint.identity import Changes, Claim, adopt, changes_since
from tpu_ray.checkpoint.store import CheckpointStore, DamagedCheckpoint
from tpu_ray.checkpoint.writer import CheckpointWriter
from tpu_ray.core.errors import Cause, Diagnosis, InputError, Severity
from tpu_ray.core.files import is_remote
from tpu_ray.core.messages import StateCheck
from tpu_ray.core.settings import setting
from tpu_ray.diagnosis.storage import diagnose_storage
from tpu_ray.gang.actors import probe
from tpu_ray.gang.controller import GangController
from tpu_ray.gang.worker_group import WorkerGroup

T = TypeVar("T")

_DISCARD_TIMEOUT_S = 30


class _Save(Enum):
    """How far the newest save has got."""

    DONE = auto()
    WRITING = auto()
    COMMITTING = auto()


class CheckpointManager:
    """Takes a folder for one launch, and has the hosts save to it beside their steps and restore from it."""

    def __init__(self, gang: GangController, location: str, claim: Claim, keep: int) -> None:
        self.location, self.claim = CheckpointStore(location).location, claim
        self.step: int | None = None
        """The newest step that is being saved, or was saved or restored, by this launch."""
        self.has_lost_save = False
        """The last save that was begun went with its runtimes."""
        self.input_position: dict[str, Any] | None = None
        """What was saved with the restored step."""
        self._gang, self._keep = gang, keep
        self._token = uuid.uuid4().hex
        self._writers: WorkerGroup
        self._save = _Save.DONE
        self._step_before: int | None = None
        self._doubted: set[int] = set()
        self._passed_over: set[int] = set()
        self._history: list[dict[str, Any]] = []
        self._to_commit: tuple[dict[str, Any], list[dict[str, Any]]] = {}, []
        self.run_key = self._in_store(adopt, claim, self._token)
        """Of the run that the folder now holds, which may be an earlier one than the claim's."""

    def changes(self) -> Changes:
        """From the settings that the restored state was trained with."""
        return self._in_store(changes_since, [self.step] if self.step else [], dict(self.claim.settings))

    def history(self, up_to: int) -> list[dict[str, Any]]:
        return self._in_store(writer.history, up_to)

    def record(self, entry: dict[str, Any]) -> None:
        """A step's metrics go into the folder too, so that it alone can rebuild the MLflow run."""
        self._history.append(entry)

    def newest_record(self) -> dict[str, Any] | None:
        """For a look before anything is compiled. None if there is no checkpoint."""
        return self._in_store(writer.newest_record)

    def attach(self, writers: WorkerGroup) -> None:
        """Saves go through these from now on. One that was under way has either been committed, or is given up."""
        self._writers = writers
        if self._save is not _Save.DONE:
            self._in_store(writer.discard, self.step, self._token)
            if self.step not in self._steps():
                self.step, self.has_lost_save = self._step_before, True
                self._history = self._to_commit[1] + self._history
            self._save = _Save.DONE

    def rewind(self, step: int) -> None:
        """To a state that has come from memory."""
        self._history = [entry for entry in self._history if entry["step"] <= step]

    def restore(self, inspect: Callable[[int], StateCheck], *, must: bool) -> int:
        """Loads the newest whole checkpoint and gives its step, or else 0. `must` refuses if all are damaged."""
        steps = self._steps()
        self.step, self._history, self.has_lost_save = None, [], False
        self.input_position = None
        for step in steps:
            try:
                self._load(step, inspect)
            except DamagedCheckpoint as damage:
                summary = f"the checkpoint of step {step} is damaged, so an earlier state is used: {damage}"
                fix = "Nothing now: the steps since then are run again. If it recurs, check the storage."
                self._gang.observer.warning(Diagnosis(Cause.UNKNOWN, summary, fix, severity=Severity.WARNING))
            else:
                self.step = step
                return step
        if steps and must:
            again = f"To start again, choose another {setting('checkpoint_dir')}."
            raise InputError(f"No checkpoint in {self.location} is whole. {again}")
        return 0

    def pass_over(self, step: int) -> bool:
        """Keeps later restores from using this step. False if no earlier checkpoint is left."""
        self._passed_over.add(step)
        return any(other < step for other in self._steps())

    def start_save(self, step: int, checksums: dict[str, int], input_position: dict[str, Any]) -> None:
        self.finish()
        self._step_before, self.step, self.has_lost_save = self.step, step, False
        self._passed_over.discard(step)
        record = {"checksums": checksums, "settings": dict(self.claim.settings), "input": input_position}
        self._to_commit = record, self._history
        self._save, self._history = _Save.WRITING, []
        self._writers.run(CheckpointWriter.start_save, self.location, step, self._token)

    def commit(self) -> None:
        """Waits for nothing. The hosts do, if they are still writing."""
        if self._save is _Save.WRITING:
            arguments = self.location, self._token, self.step, *self._to_commit, self._keep
            self._writers.watched(CheckpointWriter.commit, *arguments)
            self._save = _Save.COMMITTING

    def finish(self) -> None:
        """Returns once the newest save is committed."""
        self.commit()
        if self._save is _Save.COMMITTING:
            self._writers.run(CheckpointWriter.finish_save)
            self._save = _Save.DONE

    def free_space(self) -> None:
        """Removes what a failed save has left on a disk, when there will be no restart to do that."""
        gang, arguments = self._gang, (self.location, self.step, self._token)
        if self.step is not None and not is_remote(self.location) and gang.holds_slice:
            gang.stop_runtimes("a checkpoint could not be written")
            others = range(1, gang.num_hosts)
            gang.hosts.try_all(lambda _, actor: probe(actor, writer.discard, *arguments), _DISCARD_TIMEOUT_S, others)

    def _load(self, step: int, inspect: Callable[[int], StateCheck]) -> None:
        record, state = self._in_store(writer.read, step)
        problems = self._writers.run(CheckpointWriter.restore, state)
        if ranks := [rank for rank, problem in enumerate(problems) if problem]:
            problem = problems[ranks[0]]
            # An outage is no reason to give up the steps since an earlier checkpoint.
            if diagnose_storage(problem, ""):
                raise writer.unreadable(problem, ranks)
            if step not in self._doubted:  # It may be an outage in words that we don't know.
                self._doubted.add(step)
                raise writer.unreadable(problem, ranks)
            raise DamagedCheckpoint(problem)
        found = inspect(step)
        if found.checksums != record["checksums"]:
            raise DamagedCheckpoint("its arrays do not match the checksums that were saved with them")
        if found.non_finite:
            raise DamagedCheckpoint(f"{min(found.non_finite)} has NaN or infinity in it")
        self.input_position = record.get("input")

    def _steps(self) -> list[int]:
        return [step for step in self._in_store(writer.steps) if step not in self._passed_over]

    def _in_store(self, function: Callable[..., T], *args: Any) -> T:
        name = f"checkpoints: {function.__name__}"
        result: T = self._gang.run(writer.in_store, function, self.location, *args, name=name)[0]
        if isinstance(result, Exception):
            raise result
        return result
