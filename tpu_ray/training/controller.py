"""A training run as the driver sees it. It numbers the steps, so all hosts agree on where to pause, save or stop."""

import math
import os
import threading
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from functools import partial
from pathlib import Path
from typing import TypeVar

from tpu_ray.checkpoint.identity import Claim
from tpu_ray.checkpoint.manager import CheckpointManager
from tpu_ray.checkpoint.sharing import prove_shared
from tpu_ray.core.errors import Cause, Diagnosis, GangError, InputError
from tpu_ray.core.settings import setting
from tpu_ray.core.signals import Interrupts
from tpu_ray.core.text import name_hosts
from tpu_ray.diagnosis.layout import describe_layout, diagnose_constants, diagnose_layout
from tpu_ray.gang.controller import GangController
from tpu_ray.gang.policies import RetryPolicy, ScalingPolicy
from tpu_ray.gang.preemption import PreemptionWatch
from tpu_ray.gang.recovery import Recovery, Restart
from tpu_ray.gang.worker_group import WorkerGroup
from tpu_ray.slices.layout import Layout
from tpu_ray.training.compile import CompiledPrograms
from tpu_ray.training.config import TrainConfig
from tpu_ray.training.evaluation import Evaluator
from tpu_ray.training.export import fetch_export, fetch_weights
from tpu_ray.training.goodput import Goodput
from tpu_ray.training.profiling import Profiler
from tpu_ray.training.restoring import Restorer
from tpu_ray.training.schedule import Entry, Periodic, Rehearsal, Timer, When
from tpu_ray.training.steps import StepRunner
from tpu_ray.training.worker import TrainWorker, WorkerFacts
from tpu_ray.workload import Workload

T = TypeVar("T")

# Maintenance takes the whole slice and so its snapshots, at a moment that is not announced.
_MAINTENANCE_SAVE_S = 300


class State(StrEnum):
    """What the controller is doing."""

    STARTING = auto()
    """New runtimes build the workload."""
    LOADING = auto()
    """They restore the newest good snapshot or checkpoint, or make the first state."""
    RUNNING = auto()
    SAVING = auto()
    """The steps have ended, at the last one or because of a request to stop."""
    TRAINED = auto()
    """The hosts hold the final state."""
    RESTARTING = auto()
    RESIZING = auto()
    """The gang takes slices that have appeared, or waits for enough of them."""
    STOPPED = auto()
    """For good: interrupted, or after a failure that is not retried."""


@dataclass
class TrainContext:
    """What training takes from the program around it."""

    claim: Claim
    """Which run this is, for a checkpoint folder."""
    place_workload: Callable[[], Callable[[], Workload]]
    """Readies a new set of hosts, and gives what builds the workload on them."""
    lose_host: Callable[[int], None]
    """For a rehearsed `node_loss`."""
    interrupts: Interrupts = field(default_factory=Interrupts)
    goodput: Goodput = field(default_factory=Goodput)
    max_fetched_bytes: float = math.inf
    """An export that is larger goes beside the checkpoints, and not to the driver."""
    microbatches: int = 1
    """The workload cuts a batch into these, and each has to divide among the devices."""


class TrainController:
    """Takes a run from state to state until it is trained, and recovers from failures on the way."""

    def __init__(self, gang: GangController, config: TrainConfig, context: TrainContext) -> None:
        self.state = State.STARTING
        self.checkpoints: CheckpointManager | None = None
        if config.checkpoint_dir is not None:
            location = os.fspath(config.checkpoint_dir)
            self.checkpoints = CheckpointManager(gang, location, context.claim, config.checkpoint_keep)
        self.steps = StepRunner(gang, config, self.checkpoints, context.goodput)
        self.checker, self._snapshots = self.steps.checker, self.steps.snapshots
        retry = RetryPolicy(config.max_failures, config.max_preemptions, config.max_without_progress, config.backoff_s)
        self.recovery = Recovery(gang, retry, ScalingPolicy(config.max_per_slice, config.backoff_s))
        self._resizer = self.recovery.resizer
        for size in gang.sizes[:-1]:
            if config.batch_size % (parts := config.row_parts(gang.spec.shape, size) * context.microbatches):
                self._resizer.rule_out([size], f"a batch of {config.batch_size} rows can't be split {parts} ways")
        self.weights: Path | None = None
        """Set once the driver has them, which is only where there are no checkpoints."""
        self._gang, self._config, self._context, self._goodput = gang, config, context, context.goodput
        self._programs = CompiledPrograms(gang, config.compile_cache, has_mesh=config.mesh is not None)
        self.evaluator = Evaluator(config.eval_batches, self._programs, context.goodput)
        window, output_dir = config.profile_window, Path(config.output_dir or "").expanduser()
        self.profiler = Profiler(window, output_dir) if window else None
        self._restorer = Restorer(gang, config, self.checkpoints, self.steps, self.checker, self.evaluator)
        self._facts: WorkerFacts | None = None
        self._rehearsal = Rehearsal(config.faults(gang.sizes[-1] * gang.spec.shape.hosts), gang, context.lose_host)
        self._save_timer = Timer(config.checkpoint_every_s or math.inf, gang.clock)
        self._workers: WorkerGroup
        self._preemption: PreemptionWatch
        self._next_maintenance_save = -math.inf
        self._restart: Restart
        self._placed: tuple[object, Callable[[], Workload]] | None = None
        self._has_run, self._count_at_start = False, 0
        self._halt: Diagnosis | None = None
        self._stepping = threading.Lock()

    @property
    def shared_model_location(self) -> str | None:
        """Named by the state, so that a later launch never overwrites a model that has been registered there."""
        name = f"models/step-{self.steps.step:08}-{self.checker.digest[:8]}"
        return f"{self.checkpoints.location}/{name}" if self.checkpoints else None

    def train(self) -> str | None:
        """Runs to the last step, and fills `output_dir`. Says where the workload's export is, if it has one."""
        return self._when_trained(self._deliver)

    def evaluate(self) -> dict[str, float]:
        """The mean of each metric over the held-out batches; empty if the workload has no `evaluate`."""
        return self._when_trained(
            lambda: self.evaluator.means(self._workers, self.steps.step) if self._evaluates else {}
        )

    def fetch_weights(self, prefix: str, path: Path | str) -> None:
        """The final arrays whose names start so, as an .npz."""
        self._when_trained(partial(self._fetch_weights, prefix, path))

    def _when_trained(self, action: Callable[[], T]) -> T:
        """After a failure in the action, the final state is brought back and the action runs again."""
        handlers = {
            State.STARTING: self._start,
            State.LOADING: self._load,
            State.RUNNING: self._run,
            State.RESTARTING: self._restart_gang,
            State.RESIZING: self._resize,
        }
        try:
            while True:
                try:
                    if self.state is State.TRAINED:
                        return action()
                    self.state = handlers[self.state]()
                except GangError as error:
                    self.state = self._after_failure(error)
        except BaseException:
            self.state = State.STOPPED
            raise

    def halt(self, reason: Diagnosis, timeout_s: float) -> None:
        """For another thread. Has the hosts save and stop for good, and waits that long for it."""
        self._halt = reason
        if self._stepping.acquire(timeout=timeout_s):
            self._stepping.release()

    def close(self) -> None:
        """Frees the devices. Calls that were abandoned in flight would hold up the gang, so they end its runtimes."""
        dispatcher = self._gang.dispatcher
        if self._context.interrupts.received and dispatcher and dispatcher.is_busy:
            self._gang.stop_runtimes("training was interrupted")
        elif hasattr(self, "_workers"):
            with suppress(RuntimeError):  # The runtimes have gone, or are not the ones that trained.
                self._workers.run(TrainWorker.close)
        self._snapshots.release()
        self._gang.release_leaving()

    # The loop.

    def _schedule(self) -> list[Entry]:
        """In the order in which to run them. A save checks the state too, and takes the step's evaluation along."""
        config, every = self._config, self._config.checkpoint_every
        saving: Entry = When(self._is_time_to_save, self._save)
        if isinstance(every, int):
            saving = Periodic(every, self._saved_step, self._save)
        entries: list[Entry | None] = [
            Periodic(config.eval_every, lambda: self.evaluator.step, self._evaluate) if config.eval_every else None,
            saving if self.checkpoints else None,
            When(self._maintenance_needs_save, self._save_before_maintenance),
            When(lambda: self.steps.is_check_due, self._check),
            self.profiler,
        ]
        return [entry for entry in entries if entry]

    def _run_steps(self) -> None:
        steps, schedule, last = self.steps, self._schedule(), self._config.steps
        self._run_due(schedule)
        while steps.step < last and not self._should_stop() and not self._should_grow():
            pauses = [*(entry.next_pause(steps.step) for entry in schedule), *self._rehearsal.pauses(steps.step)]
            until = max(steps.step + 1, min([last, *(pause for pause in pauses if pause is not None)]))
            if steps.run_to(self._workers, until, self._rehearsal.take(steps.step + 1), self._should_pause):
                self._compile_step(steps.step + 1)
            self._run_due(schedule)
        if self._config.eval_every and self.evaluator.step < steps.step == last:
            self._evaluate()

    def _run_due(self, schedule: list[Entry]) -> None:
        for entry in schedule:
            # Bad steps may yet turn out to be where the run diverged, so all waits for a good one.
            if entry.is_due(self.steps.step) and not self.steps.bad_steps:
                entry.run(self.steps.step)

    def _check(self) -> None:
        self.checker.check(self._workers, self.steps.step)

    def _save(self) -> None:
        assert self.checkpoints is not None
        if self.steps.step != self._saved_step():
            self._check()
            position = self.steps.inputs.position(self.steps.step)
            self.checkpoints.start_save(self.steps.step, self.checker.checksums, position)
            self._gang.observer.event("saving", step=self.steps.step)
            self._goodput.book("saving")
            self._save_timer.start()
            self.steps.warn_if_saves_are_slow()

    def _evaluate(self) -> None:
        if self._should_stop():  # The save comes first, and a resume makes up for this.
            return
        step = self.steps.step
        entry = {"step": step, "metrics": self.evaluator.run(self._workers, step), "time": time.time()}
        self._gang.observer.event("evaluated", **entry)
        if self.checkpoints:
            self.checkpoints.record({**entry, "adds": True})

    def _saved_step(self) -> int:
        return (self.checkpoints and self.checkpoints.step) or 0

    def _should_stop(self) -> bool:
        return bool(self._context.interrupts.received or self._reason_to_stop())

    def _is_time_to_save(self) -> bool:
        return bool(self.checkpoints) and self._save_timer.has_run_out()

    def _should_grow(self) -> bool:
        return self._resizer.can_grow and self.steps.step > 0 and not self.steps.bad_steps

    def _should_pause(self) -> bool:
        return self._should_stop() or self._should_grow() or self._is_time_to_save() or self._maintenance_needs_save()

    def _maintenance_needs_save(self) -> bool:
        return self._preemption.expects_maintenance and self._gang.clock.now() >= self._next_maintenance_save

    def _save_before_maintenance(self) -> None:
        if self.checkpoints:
            self._save()
        else:
            self._check()
            self._keep_weights()
        self._next_maintenance_save = self._gang.clock.now() + _MAINTENANCE_SAVE_S

    def _reason_to_stop(self) -> Diagnosis | None:
        return self._halt or self._preemption.preemption()

    # One method for each state. It gives the next.

    def _start(self) -> State:
        gang = self._gang
        if gang.spec.num_slices not in self._resizer.sizes:
            return State.RESIZING
        # A new actor has a new folder, even on the same host.
        if self._placed is None or self._placed[0] != gang.hosts.handles:
            if self.checkpoints:
                prove_shared(gang, self.checkpoints.location)
            self._placed = list(gang.hosts.handles), self._context.place_workload()
        layout = self._config.layout(gang.slices[0].shape, len(gang.slices))
        self._count_at_start = self.steps.count
        arguments = self._placed[1], self._config, layout, self._programs.take_for_start()
        self._workers = WorkerGroup(gang, TrainWorker, *arguments, name="load the workload")
        facts: list[WorkerFacts] = self._workers.run(TrainWorker.facts)
        if errors := {rank: own.load_error for rank, own in enumerate(facts) if own.load_error}:
            self._programs.discard(f"it did not load on {name_hosts(errors)}: {errors[min(errors)]}")
            self._workers.run(TrainWorker.close)
            return State.STARTING
        if facts[0].iterates:
            self._resizer.rule_out(gang.sizes, "batch_iterator has a position for each host of all the slices")
            if self._resizer.is_short:
                return State.RESIZING
        self.steps.inputs.open(self._workers, facts)
        if self._facts is None:
            self._refuse_early(facts[0])
            self._show_layout(layout)
            self._facts = facts[0]
        self._book_start()
        if self._programs.exported is None:
            self._compile_step(1)
        return State.LOADING

    def _load(self) -> State:
        self._restorer.load(self._workers, is_growing=bool(self._resizer.newcomers))
        if self.profiler:
            self.profiler.attach(self._workers, self.steps.step)
        self._book_start()
        if self.steps.step < self._config.steps:
            self._compile_step(self.steps.step + 1)
        self.recovery.has_recovered()
        return State.RUNNING

    def _run(self) -> State:
        interrupts, self._has_run = self._context.interrupts, True
        self._preemption = PreemptionWatch(self._gang, may_move=self.recovery.allows_preemption)
        with self._stepping, interrupts.deferred(self._gang.observer.status), self._preemption.polling():
            try:
                self._save_again_after_outage()
                with self._watching_for_slices():
                    self._run_steps()
                if self.steps.step < self._config.steps and not self._should_stop():
                    self._prepare_to_grow()
                    if not self._should_stop():  # A signal or a notice may have come meanwhile.
                        return State.RESIZING
                self.state = State.SAVING
                self._save_last_step()
                if self.profiler:
                    self.profiler.finish(self.steps.step)
            except GangError as error:
                if error.diagnosis.cause is Cause.DIVERGED and self._restorer.can_go_further_back():
                    return State.LOADING
                raise
        if interrupts.received:
            raise KeyboardInterrupt
        if self.steps.step < self._config.steps and (reason := self._reason_to_stop()):
            raise GangError(reason)
        if self.checkpoints:  # An export may need the RAM.
            self._snapshots.release()
        return State.TRAINED

    def _restart_gang(self) -> State:
        self.recovery.restart(self._restart)
        return State.STARTING

    def _resize(self) -> State:
        if not self._resizer.resize():  # Another job has got the slice first.
            return State.RUNNING
        self._gang.start()
        return State.STARTING

    def _after_failure(self, error: GangError) -> State:
        self._goodput.book("recovering")
        resizer, held = self._resizer, self._gang.spec.num_slices
        if error.diagnosis.cause is Cause.HBM_EXHAUSTED and resizer.is_short and not resizer.newcomers:
            resizer.rule_out(range(held + 1), error.diagnosis.summary)
            return State.RESIZING
        if (found := error.diagnosis).bad_input and not resizer.newcomers:
            is_some = 0 < len(found.hosts) < self._gang.spec.num_hosts
            raise InputError(f"On {name_hosts(found.hosts)}: " * is_some + found.summary) from None
        if self._context.interrupts.received and self._gang.holds_slice:
            raise KeyboardInterrupt
        if self.steps.count == self._count_at_start and self._programs.may_have_caused(found):
            with suppress(GangError):  # With no restart left, the failure is reported as it is.
                cause = Cause.UNKNOWN if found.cause is Cause.USER_ERROR else found.cause
                retried = GangError(replace(found, cause=cause, permanent=False))
                self._restart = self.recovery.plan(retried, self.steps.furthest, self._saved_step())
                self._programs.discard("the hosts failed as soon as they had loaded it")
                return State.RESTARTING
        try:
            self._restart = self.recovery.plan(error, self.steps.furthest, self._saved_step())
        except GangError:
            if self.checkpoints and error.diagnosis.cause is Cause.STORAGE_ERROR:
                self.checkpoints.free_space()
            raise
        return State.RESTARTING

    # Their parts.

    @property
    def _evaluates(self) -> bool:
        return bool(self._facts and self._facts.can_evaluate)

    def _refuse_early(self, facts: WorkerFacts) -> None:
        """What would otherwise be found only after the compile."""
        if self._config.eval_every and not facts.can_evaluate:
            raise InputError(f"{setting('eval_every')} is set, but the workload has no `evaluate`.")
        if facts.iterates or self._config.init_from:
            if record := self.checkpoints and self.checkpoints.newest_record():
                self.steps.inputs.require_resumable(record.get("input"))
            else:
                self._restorer.existing.find()

    def _show_layout(self, layout: Layout) -> None:
        observer, (arrays, constant_bytes) = self._gang.observer, self._workers.run(TrainWorker.placement)[0]
        text, table = describe_layout(layout, arrays), describe_layout(layout, arrays, whole=True)
        observer.event("layout", axes=dict(layout.axes), text=text, table=table)
        constants = diagnose_constants(constant_bytes, sum(array.num_bytes for array in arrays))
        for warning in filter(None, [*diagnose_layout(layout, arrays), constants]):
            observer.warning(warning)

    def _save_again_after_outage(self) -> None:
        """Before any step, or a run whose storage stays down would seem to advance for ever."""
        checkpoints = self.checkpoints
        if checkpoints and checkpoints.has_lost_save and self.recovery.last_cause is Cause.STORAGE_ERROR:
            self._save()
            checkpoints.finish()

    def _watching_for_slices(self) -> AbstractContextManager[None]:
        if self.checkpoints or self._snapshots.is_on_everywhere or not self._resizer.is_short:
            return self._resizer.watching(self.recovery.steady_s)
        self._gang.observer.status("No further slice can be taken without checkpoints, or snapshots on every host")
        return nullcontext()

    def _prepare_to_grow(self) -> None:
        self._check()
        self._take_snapshot()
        if self.checkpoints:
            if not self._snapshots.is_on_everywhere:
                self._save()
            self.checkpoints.finish()
        self._goodput.book("saving")

    def _take_snapshot(self) -> None:
        if (step := self.steps.step) > self._snapshots.step and not self.steps.bad_steps:
            self._snapshots.take(step, self.steps.inputs.position(step))

    def _save_last_step(self) -> None:
        if self.checkpoints:
            self._save()
            self.checkpoints.finish()
            self._goodput.book("saving")
        else:
            self._check()
            if self._context.interrupts.received or self.steps.step < self._config.steps:
                self._keep_weights()
        if self.steps.step < self._config.steps and not self._context.interrupts.received:
            self._take_snapshot()  # After a notice, the run goes on.

    def _compile_step(self, step: int) -> None:
        if self._programs.prepare(self._workers, "step", step):
            self._goodput.book("compiling")

    def _book_start(self) -> None:
        self._goodput.book("recovering" if self.recovery.restarts or self._has_run else "startup")

    def _deliver(self) -> str | None:
        if self._config.output_dir is None:
            return None
        self._keep_weights()
        folder = Path(self._config.output_dir, "model").expanduser()
        is_seen = bool(self.checkpoints and Path(self.checkpoints.location).parent == folder.parent.resolve())
        shared, max_bytes = self.shared_model_location, self._context.max_fetched_bytes
        return fetch_export(self._workers, folder, shared, max_bytes, hosts_see_folder=is_seen)

    def _keep_weights(self) -> None:
        if self._config.output_dir is not None and not self.checkpoints and self.steps.step:
            path = Path(self._config.output_dir, "weights.npz").expanduser()
            self._fetch_weights("", path)
            self.weights = path

    def _fetch_weights(self, prefix: str, path: Path | str) -> None:
        fetch_weights(self._workers, [name for name in self.checker.checksums if name.startswith(prefix)], path)
