"""The driver's side of saving and restoring. The folder may be out of its sight, so host 0 acts for it."""

import uuid
from collections.abc import Callable
from typing import Any, TypeVar

from tpu_ray.diagnosis.finding import Cause, Diagnosis, Severity
from tpu_ray.errors import InputError
from tpu_ray.gang.crew import Crew
from tpu_ray.training import store_calls
from tpu_ray.training.checkpoint_store import DamagedCheckpoint
from tpu_ray.training.identity import Claim, adopt
from tpu_ray.training.remote import Trainers
from tpu_ray.training.trainer import Trainer

T = TypeVar("T")


class Checkpoints:
    def __init__(self, crew: Crew, location: str, every: int, keep: int) -> None:
        self.location, self.every = location, every
        self.step: int | None = None
        """The newest step that is being saved, or was saved or restored, by these runtimes."""
        self._crew, self._keep = crew, keep
        self._writer = uuid.uuid4().hex
        self._doubted: set[int] = set()
        self._history: list[dict[str, Any]] = []
        self._uncommitted: tuple[dict[str, Any], list[dict[str, Any]]] | None = None
        self._unconfirmed = False

    def open(self, claim: Claim) -> str:
        """Returns the run's key."""
        return self._on_lead(adopt, self.location, claim, self._writer)

    def history(self, up_to: int) -> list[dict[str, Any]]:
        return self._on_lead(store_calls.history, self.location, up_to)

    def record(self, entry: dict[str, Any]) -> None:
        """A step's metrics go into the folder too, so that it alone can rebuild the MLflow run."""
        self._history.append(entry)

    def restore(self, trainers: Trainers, checksums: Callable[[], dict[str, int]], *, must: bool) -> int:
        """Loads the newest whole checkpoint and gives its step, or else 0. `must` refuses if all are damaged."""
        steps = self._on_lead(store_calls.steps, self.location, self.step)
        self.step, self._history, self._uncommitted, self._unconfirmed = None, [], None, False
        for step in steps:
            try:
                record, state = self._on_lead(store_calls.read, self.location, step)
                if problem := next(filter(None, trainers.run(Trainer.restore, state)), None):
                    # A read that fails once may be the network's fault.
                    if step not in self._doubted:
                        self._doubted.add(step)
                        raise store_calls.unreadable(problem)
                    raise DamagedCheckpoint(problem)
                if checksums() != record["checksums"]:
                    raise DamagedCheckpoint("its arrays do not match the checksums that were saved with them")
            except DamagedCheckpoint as damage:
                summary = f"the checkpoint of step {step} is damaged, so an earlier state is used: {damage}"
                fix = "Nothing now: the steps since then are run again. If it recurs, check the storage."
                self._crew.observer.warning(Diagnosis(Cause.UNKNOWN, summary, fix, severity=Severity.WARNING))
            else:
                self.step = step
                return step
        if steps and must:
            raise InputError(
                f"No checkpoint in {self.location} is whole. To start again, choose another checkpoint.dir."
            )
        return 0

    def start_save(self, trainers: Trainers, step: int, checksums: dict[str, int]) -> None:
        self.finish(trainers)
        self.step = step
        trainers.run(Trainer.start_save, self.location, step, self._writer)
        self._uncommitted, self._history = ({"checksums": checksums}, self._history), []

    def advance(self, trainers: Trainers, hosts_busy: bool) -> None:
        """Called between steps. Commits once the hosts have written, and waits for nothing."""
        if self._uncommitted and not hosts_busy:
            self._commit(trainers)

    def finish(self, trainers: Trainers) -> None:
        if self._uncommitted:
            self._commit(trainers)
        if self._unconfirmed:
            trainers.run(Trainer.finish_save)
            self._unconfirmed = False

    def _commit(self, trainers: Trainers) -> None:
        assert self._uncommitted is not None
        trainers.watched(Trainer.commit, self.location, self._writer, self.step, *self._uncommitted, self._keep)
        self._uncommitted, self._unconfirmed = None, True

    def _on_lead(self, function: Callable[..., T], *args: Any) -> T:
        result: T = self._crew.run(store_calls.if_lead, function, *args, name=f"checkpoints: {function.__name__}")[0]
        if isinstance(result, Exception):
            raise result
        return result
