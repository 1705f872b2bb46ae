"""The driver's side of saving and restoring. The folder may be out of its sight, so host 0 acts for it."""

import uuid
from collections.abc import Callable
from typing import Any, TypeVar

from tpu_ray.checkpoint import writer
from tpu_ray.checkpoint.identity import Changes, Claim, adopt, changes_since
from tpu_ray.checkpoint.store import DamagedCheckpoint
from tpu_ray.core.errors import Cause, Diagnosis, InputError, Severity
from tpu_ray.diagnosis.storage import diagnose_storage
from tpu_ray.gang.actors import probe
from tpu_ray.gang.controller import GangController
from tpu_ray.training.worker import StateCheck, TrainWorker
from tpu_ray.training.worker_group import TrainWorkerGroup

T = TypeVar("T")

_DISCARD_TIMEOUT_S = 30


class CheckpointManager:
    def __init__(self, gang: GangController, location: str, every: int, keep: int) -> None:
        self.location, self.every = location, every
        self.step: int | None = None
        """The newest step that is being saved, or was saved or restored, by these runtimes."""
        self._gang, self._keep = gang, keep
        self._writer = uuid.uuid4().hex
        self._settings: dict[str, Any] = {}
        self._doubted: set[int] = set()
        self._passed_over: set[int] = set()
        self._history: list[dict[str, Any]] = []
        self._uncommitted: tuple[dict[str, Any], list[dict[str, Any]]] | None = None
        self._unconfirmed = False

    def open(self, claim: Claim) -> str:
        """Returns the run's key."""
        self._settings = dict(claim.settings)
        return self._on_lead(adopt, self.location, claim, self._writer)

    def changes(self) -> Changes:
        """From the settings that the restored state was trained with."""
        return self._on_lead(changes_since, self.location, [self.step] if self.step else [], self._settings)

    def is_due(self, step: int) -> bool:
        return step // self.every > (self.step or 0) // self.every

    def history(self, up_to: int) -> list[dict[str, Any]]:
        return self._on_lead(writer.history, self.location, up_to)

    def record(self, entry: dict[str, Any]) -> None:
        """A step's metrics go into the folder too, so that it alone can rebuild the MLflow run."""
        self._history.append(entry)

    def restore(self, workers: TrainWorkerGroup, inspect: Callable[[], StateCheck], *, must: bool) -> int:
        """Loads the newest whole checkpoint and gives its step, or else 0. `must` refuses if all are damaged."""
        if self.step is not None:
            self._on_lead(writer.discard, self.location, self.step, self._writer)
        steps = self._steps()
        self.step, self._history, self._uncommitted, self._unconfirmed = None, [], None, False
        for step in steps:
            try:
                record, state = self._on_lead(writer.read, self.location, step)
                if problem := next(filter(None, workers.run(TrainWorker.restore, state)), None):
                    # An outage is no reason to give up the steps since an earlier checkpoint.
                    if diagnose_storage(problem, ""):
                        raise writer.unreadable(problem)
                    if step not in self._doubted:  # It may be an outage in words that we don't know.
                        self._doubted.add(step)
                        raise writer.unreadable(problem)
                    raise DamagedCheckpoint(problem)
                state_check = inspect()
                if state_check.checksums != record["checksums"]:
                    raise DamagedCheckpoint("its arrays do not match the checksums that were saved with them")
                if state_check.non_finite:
                    raise DamagedCheckpoint(f"{min(state_check.non_finite)} has NaN or infinity in it")
            except DamagedCheckpoint as damage:
                summary = f"the checkpoint of step {step} is damaged, so an earlier state is used: {damage}"
                fix = "Nothing now: the steps since then are run again. If it recurs, check the storage."
                self._gang.observer.warning(Diagnosis(Cause.UNKNOWN, summary, fix, severity=Severity.WARNING))
            else:
                self.step = step
                return step
        if steps and must:
            raise InputError(
                f"No checkpoint in {self.location} is whole. To start again, choose another checkpoint.dir."
            )
        return 0

    def pass_over(self, step: int) -> bool:
        """Keeps later restores from using this step. False if there is no earlier state to go back to."""
        self._passed_over.add(step)
        return step <= self.every or any(other < step for other in self._steps())

    def start_save(self, workers: TrainWorkerGroup, step: int, checksums: dict[str, int]) -> None:
        self.finish(workers)
        self.step = step
        self._passed_over.discard(step)
        workers.run(TrainWorker.start_save, self.location, step, self._writer)
        self._uncommitted, self._history = ({"checksums": checksums, "settings": self._settings}, self._history), []

    def advance(self, workers: TrainWorkerGroup, hosts_busy: bool) -> None:
        """Called between steps. Commits once the hosts have written, and waits for nothing."""
        if self._uncommitted and not hosts_busy:
            self._commit(workers)

    def finish(self, workers: TrainWorkerGroup) -> None:
        if self._uncommitted:
            self._commit(workers)
        if self._unconfirmed:
            workers.run(TrainWorker.finish_save)
            self._unconfirmed = False

    def free_space(self) -> None:
        """Removes what a failed save has left on a disk, when there will be no restart to do that."""
        gang, arguments = self._gang, (self.location, self.step, self._writer)
        if self.step is not None and "://" not in self.location and gang.holds_slice:
            gang.stop_runtimes("a checkpoint could not be written")
            others = range(1, len(gang.hosts.nodes))
            gang.hosts.try_all(lambda _, actor: probe(actor, writer.discard, *arguments), _DISCARD_TIMEOUT_S, others)

    def _steps(self) -> list[int]:
        return [step for step in self._on_lead(writer.steps, self.location) if step not in self._passed_over]

    def _commit(self, workers: TrainWorkerGroup) -> None:
        assert self._uncommitted is not None
        workers.watched(TrainWorker.commit, self.location, self._writer, self.step, *self._uncommitted, self._keep)
        self._uncommitted, self._unconfirmed = None, True

    def _on_lead(self, function: Callable[..., T], *args: Any) -> T:
        result: T = self._gang.run(writer.if_lead, function, *args, name=f"checkpoints: {function.__name__}")[0]
        if isinstance(result, Exception):
            raise result
        return result
