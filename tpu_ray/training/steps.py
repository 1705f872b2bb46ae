"""Feeds the hosts their steps, and takes in their reports: compares them, and turns them into events."""

import math
import time
from array import array
from collections import deque
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean, median
from typing import Any

from tpu_ray.checkpoint.manager import CheckpointManager
from tpu_ray.checkpoint.snapshots import SnapshotManager
from tpu_ray.core.errors import Diagnosis, GangError, Severity
from tpu_ray.diagnosis.agreement import diagnose_losses
from tpu_ray.diagnosis.divergence import diverged_loss
from tpu_ray.diagnosis.pace import STEPS_COMPARED, diagnose_input_wait, diagnose_slow_host, diagnose_slow_saves
from tpu_ray.gang.calls import PendingCall
from tpu_ray.gang.controller import GangController
from tpu_ray.gang.worker_group import WorkerGroup
from tpu_ray.training.config import Fault, TrainConfig
from tpu_ray.training.goodput import Goodput
from tpu_ray.training.inputs import InputTracker
from tpu_ray.training.memory_watch import MemoryWatch
from tpu_ray.training.rates import step_rates
from tpu_ray.training.state_checks import StateChecker
from tpu_ray.training.worker import FinishedStep, StepReport, StepRequest, TrainWorker

# Short steps share a call of up to this length, and so its cost. Under a second, its answer is also the heartbeat.
# A longer one would delay the save after a notice.
_CALL_S = 0.9
_MAX_STEPS_PER_CALL = 100
# One runs while the next waits on the hosts, so the devices never wait for the driver.
_CALLS_IN_FLIGHT = 2
# A host keeps about this much work on its devices, so that they don't notice when it is held up for a moment.
_AHEAD_S = 0.025
_MAX_STEPS_AHEAD = 4
# Taking a batch that is ready is quicker than this.
_LEAST_WAIT_S = 0.001


class StepRunner:
    """Runs stretches of steps, and knows how far the run has got."""

    def __init__(
        self, gang: GangController, config: TrainConfig, checkpoints: CheckpointManager | None, goodput: Goodput
    ) -> None:
        self.step = 0
        """The last one that the hosts' state has been through."""
        self.furthest = 0
        self.last_finite = 0
        """The latest step whose loss was finite."""
        self.losses = array("d")
        """Of steps 1 to `step`."""
        self.memory = MemoryWatch(gang.observer, config.memory_every_s)
        self.inputs = InputTracker(gang, config.batch_size)
        self.checker = StateChecker()
        self.snapshots = SnapshotManager(gang, config.snapshot_every)
        self._gang, self._config, self._checkpoints, self._goodput = gang, config, checkpoints, goodput
        self.count = 0
        """Of the steps that this driver has seen finish, with repeats."""
        self._recent: deque[tuple[FinishedStep, ...]] = deque(maxlen=STEPS_COMPARED)
        self._warned: set[str] = set()
        self._is_under_way = False
        """The first step on a new state is reported by itself, since it shows that the start has succeeded."""

    @property
    def bad_steps(self) -> int:
        """How many steps in a row, up to now, had a loss that is not finite."""
        return 0 if "finite" in self._gang.spec.skip_checks else self.step - self.last_finite

    @property
    def is_check_due(self) -> bool:
        """The hosts check the state as they go. That leaves the last step of a stretch, and those after a bad one."""
        every = self._config.check_every
        return self.step // every > self.checker.step // every and not self.bad_steps

    def run_to(self, workers: WorkerGroup, last: int, faults: list[Fault], should_stop: Callable[[], bool]) -> bool:
        """Leaves the hosts idle. True if they hold the next step back, because its batch has new shapes."""
        if self.furthest > self.step:  # The time of repeated steps is booked apart.
            last = min(last, self.furthest)
        pending: deque[PendingCall] = deque()
        unsent, checks = range(self.step + 1, last + 1), range(0, last, self._config.check_every)
        while steps := unsent[: self._steps_per_call()]:
            due = self.snapshots.next_step(self.step, steps[0], self._step_s())
            snapshot = None
            if due is not None and due <= steps[-1] and due < self._config.steps:
                if pending and self.snapshots.requested and self._record_results(pending.popleft()):
                    break
                # It ends its call, so the driver has every step that a snapshot has.
                steps, snapshot = range(steps[0], due + 1), self.snapshots.request()
            request = StepRequest(steps, self._steps_ahead(), checks, faults, self.memory.is_due(steps[0]), snapshot)
            pending.append(workers.watched(TrainWorker.train, request))
            self._is_under_way = True
            unsent, faults = unsent[len(steps) :], []
            if len(pending) == _CALLS_IN_FLIGHT and self._record_results(pending.popleft()):
                break
            if should_stop() or self.is_check_due:
                break
        pending.append(workers.watched(TrainWorker.drain))
        held = [self._record_results(call) for call in pending]
        self.snapshots.requested = None  # The hosts take none while they hold a step back.
        return held[-1]

    def rewind(self, step: int) -> None:
        """To a state that has been restored, or made anew."""
        self.step, self.last_finite = step, min(self.last_finite, step)
        self._is_under_way = False
        del self.losses[step:]
        if self._recent and len(self._recent[0]) != self._gang.num_hosts:  # Steps now take another time.
            self._recent.clear()

    def replay(self, history: list[dict[str, Any]]) -> None:
        """The steps that earlier launches ran. One whose record is lost has a loss of NaN."""
        self.furthest, self.last_finite = max(self.furthest, self.step), self.step
        self.losses = array("d", [math.nan]) * self.step
        for entry in history:
            self._gang.observer.event("step_replayed", **entry)
            if "train/loss" not in entry["metrics"]:  # An evaluation before step 1.
                continue
            loss = self.losses[entry["step"] - 1] = float(entry["metrics"]["train/loss"])
            if math.isfinite(loss):
                self.last_finite = entry["step"]

    def warn_if_saves_are_slow(self) -> None:
        seconds = self._goodput.seconds
        if slow := diagnose_slow_saves(seconds["saving"], seconds["training"] + seconds["repeated"]):
            self._warn_once("saves", slow)

    def _step_s(self) -> float:
        return fmean(hosts[0].duration_s for hosts in self._recent) if self._recent else 0

    def _steps_ahead(self) -> int:
        if not self._is_under_way:
            return 0
        return min(math.ceil(_AHEAD_S / step_s), _MAX_STEPS_AHEAD) if (step_s := self._step_s()) else 1

    def _steps_per_call(self) -> int:
        if not self._is_under_way:
            return 1
        call_s = min(max(_CALL_S, self._gang.hosts.round_s), self._config.memory_every_s)
        step_s = self._step_s()
        # The first steps say little: their batches were loaded ahead. And no step's time includes a check's.
        most = min(self.count // 2, self._config.check_every, _MAX_STEPS_PER_CALL)
        return max(1, min(int(call_s / step_s) if step_s else 1, most))

    def _record_results(self, call: PendingCall) -> bool:
        """True if the hosts are holding a step back."""
        reports: list[StepReport] = call.result()
        if any(report.held for report in reports):
            self._gang.running().require_same_inputs()
        if answers := [report.snapshot for report in reports if report.snapshot]:
            self._goodput.book_part("snapshots", max(taken.cost_s for taken, _ in answers))
        for by_host in zip(*(report.finished for report in reports), strict=True):
            self._record_step(by_host)
        if answers:
            position = self.inputs.describe(self.step, [own for _, own in answers])
            # Bad steps may yet turn out to be where the run diverged.
            self.snapshots.record([taken for taken, _ in answers], self.step, None if self.bad_steps else position)
        if readings := [reading for report in reports for reading in report.memory]:
            self.memory.add(self.step, readings)
        if self._checkpoints and not any(report.saving for report in reports):
            self._checkpoints.commit()
        return reports[0].held

    def _record_step(self, by_host: tuple[FinishedStep, ...]) -> None:
        first, losses = by_host[0], [host.metrics["loss"] for host in by_host]
        if "state" not in self._gang.spec.skip_checks and (finding := diagnose_losses(first.step, losses)):
            raise GangError(finding)
        self.inputs.record(first.step, [host.batch_digest for host in by_host])
        self._goodput.book("training" if first.step > self.furthest else "repeated")
        self.step, self.furthest = first.step, max(self.furthest, first.step)
        self.losses.append(losses[0])
        self.snapshots.interval.trained(first.duration_s)
        metrics = {f"train/{name}": value for name, value in first.metrics.items() if name != "tokens"}
        metrics["train/step_time_s"] = first.duration_s
        waits_s = [host.input_wait_s for host in by_host]
        metrics["train/input_wait_s"] = longest_s = max(waits_s)
        if longest_s > _LEAST_WAIT_S:
            metrics["train/input_wait_host"] = waits_s.index(longest_s)
        self._recent.append(by_host)
        # Where several steps are in flight, a host may learn of their ends together.
        seconds = mean_s if (mean_s := self._step_s()) < _AHEAD_S else first.duration_s
        metrics |= step_rates(first.metrics, seconds, self._gang.slices)
        if self._gang.is_elastic:
            metrics["train/num_slices"] = self._gang.spec.num_slices
        entry = {"step": first.step, "metrics": metrics, "time": time.time()}
        self._gang.observer.event("step", **entry)
        self.count += 1
        self._warn_if_slow()
        self._require_finite(losses[0])
        if self._checkpoints:
            self._checkpoints.record(entry)
        # Bad steps may yet turn out to be where the run diverged, so the check waits for a good one.
        if (states := [host.state for host in by_host if host.state]) and not self.bad_steps:
            self.checker.judge(states, first.step, self._gang.spec.skip_checks)

    def _require_finite(self, loss: float) -> None:
        if math.isfinite(loss):
            self.last_finite = self.step
            return
        found = diverged_loss(self.step, loss, self.step - self.last_finite)
        if self.bad_steps > self._config.max_bad_steps:
            raise GangError(found)
        fix = "Nothing, if the workload skips such steps. Otherwise lower the learning rate, and check the data."
        self._warn_once("loss", replace(found, fix=fix, severity=Severity.WARNING))

    def _warn_if_slow(self) -> None:
        if self.step % STEPS_COMPARED == 0 and len(self._recent) == STEPS_COMPARED:
            waits_s = [[finished.input_wait_s for finished in host] for host in zip(*self._recent, strict=True)]
            steps_s = [hosts[0].duration_s for hosts in self._recent]
            if slow := diagnose_slow_host(waits_s, median(steps_s)) or diagnose_input_wait(waits_s, fmean(steps_s)):
                self._warn_once("slow", slow)

    def _warn_once(self, topic: str, warning: Diagnosis) -> None:
        if topic not in self._warned:
            self._warned.add(topic)
            self._gang.observer.warning(warning)
