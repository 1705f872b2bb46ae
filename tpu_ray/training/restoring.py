"""Gives new runtimes their state: from a snapshot, from a checkpoint, from existing weights, or from `init`."""

from contextlib import suppress
from functools import partial
from typing import Any

from tpu_ray.checkpoint.identity import Changes, describe_changes
from tpu_ray.checkpoint.manager import CheckpointManager
from tpu_ray.core.errors import Cause, Diagnosis, GangError
from tpu_ray.gang.controller import GangController
from tpu_ray.gang.worker_group import WorkerGroup
from tpu_ray.training.config import TrainConfig
from tpu_ray.training.evaluation import Evaluator
from tpu_ray.training.existing_weights import ExistingWeights
from tpu_ray.training.state_checks import StateChecker
from tpu_ray.training.steps import StepRunner
from tpu_ray.training.worker import TrainWorker


class Restorer:
    """Loads the newest good state, and brings the driver's records and the input to its step."""

    def __init__(
        self,
        gang: GangController,
        config: TrainConfig,
        checkpoints: CheckpointManager | None,
        steps: StepRunner,
        checker: StateChecker,
        evaluator: Evaluator,
    ) -> None:
        self.existing = ExistingWeights(gang, config.init_from, checker)
        self._gang, self._config, self._checkpoints, self._snapshots = gang, config, checkpoints, steps.snapshots
        self._steps, self._checker, self._evaluator = steps, checker, evaluator
        self._workers: WorkerGroup
        self._changed_at: int | None = None
        """The step after which `resume_allow` has changed a setting."""

    def load(self, workers: WorkerGroup, *, is_growing: bool) -> None:
        """`is_growing` says that slices have just been added to a run that was going well."""
        self._workers = workers
        checkpoints, checker = self._checkpoints, self._checker
        is_initialized = checker.exempt is None
        if is_initialized:
            workers.run(TrainWorker.initialize)
            checker.exempt = checker.inspect(workers, 0).non_finite
        if checkpoints:
            checkpoints.attach(
                WorkerGroup(self._gang, TrainWorker.checkpoint_writer, workers, name="checkpoint_writer")
            )
        self._snapshots.attach(WorkerGroup(self._gang, TrainWorker.snapshot_writer, workers, name="snapshot_writer"))
        if not self._load_snapshot(is_growing):
            self._load_checkpoint(is_initialized)

    def can_go_further_back(self) -> bool:
        """A finite state can be so far gone that its first loss is not, and then no new setting can help."""
        checkpoints, restored = self._checkpoints, self._changed_at
        if not checkpoints:
            return False
        with suppress(GangError):
            checkpoints.finish()  # A save that was under way is of a good state.
        if not restored or restored != self._steps.last_finite:
            return False
        every = self._config.checkpoint_every
        if not checkpoints.pass_over(restored) and not (isinstance(every, int) and restored <= every):
            return False
        self._snapshots.forget()
        self._gang.observer.status(f"The state of step {restored} diverges at once, so an earlier one is used")
        self._workers.watched(TrainWorker.drain).result()
        return True

    def _load_snapshot(self, is_growing: bool) -> bool:
        steps, newest = self._steps, self._snapshots.step
        saved = (self._checkpoints and self._checkpoints.step) or 0
        # Slices that can't be filled are given up, and the snapshot is then needed again.
        is_growing = is_growing and newest > saved
        find_fault = partial(self._checker.find_fault, self._workers)
        if not (found := self._snapshots.restore(saved, find_fault, newest_only=is_growing)):
            if is_growing:
                summary = "it could not get the state from the other hosts"
                fix = "Check Ray's ports between the slices."
                raise GangError(Diagnosis(Cause.NETWORK_BLOCKED, summary, fix, permanent=True))
            if newest > saved:
                self._gang.observer.status(f"The hosts no longer have all of the snapshot of step {newest}")
            return False
        snapshot, source = found
        steps.rewind(snapshot.step)
        self._gang.observer.event("restored", step=snapshot.step, source=source)
        if self._checkpoints:
            self._checkpoints.rewind(snapshot.step)
        self._catch_up(snapshot.input_position, [], same_data=True)
        if source == "peer":  # So that every host has its own again.
            self._snapshots.take(snapshot.step, snapshot.input_position)
        return True

    def _load_checkpoint(self, is_initialized: bool) -> None:
        """Or makes the first state, if there is none."""
        workers, checkpoints, steps = self._workers, self._checkpoints, self._steps
        self._snapshots.forget()
        step = (
            checkpoints.restore(partial(self._checker.inspect, workers), must=not steps.furthest) if checkpoints else 0
        )
        steps.rewind(step)
        if step:
            self._gang.observer.event("restored", step=step, source="storage")
        else:
            if not is_initialized:
                workers.run(TrainWorker.initialize)
            if not self.existing.load(workers) and not is_initialized:
                self._checker.check(self._workers, self._steps.step)
        history = checkpoints.history(step) if checkpoints and step > len(steps.losses) else None
        if history is not None:
            steps.replay(history)
        changes, position = (checkpoints.changes(), checkpoints.input_position) if checkpoints else ({}, None)
        self._catch_up(position, history or [], same_data=not changes)
        if checkpoints:
            self._apply_changed_settings(checkpoints, changes)

    def _catch_up(self, position: dict[str, Any] | None, history: list[dict[str, Any]], *, same_data: bool) -> None:
        """Brings all that is not the state to the step that has been loaded."""
        step, inputs = self._steps.step, self._steps.inputs
        self._evaluator.rewind(step, history)
        if step:
            inputs.require_resumable(position)
        inputs.seek(step, position, same_data=same_data)

    def _apply_changed_settings(self, checkpoints: CheckpointManager, changes: Changes) -> None:
        step, observer = self._steps.step, self._gang.observer
        if step and checkpoints.claim.changes_workload(changes):
            self._workers.run(TrainWorker.reset_hyperparameters)
            self._checker.check(self._workers, self._steps.step)
        if changes and step != self._changed_at:
            self._changed_at = step
            lines = "; ".join(describe_changes(changes))
            observer.status(f"After step {step}, as resume_allow permits: {lines}")
            tags = {f"settings_changed.step_{step}": lines}
            observer.event("settings_changed", step=step, changes=changes, tags=tags)
