"""Carries out what the policies decide."""

from dataclasses import dataclass, replace

from tpu_ray.core.errors import Cause, Diagnosis, GangError, Severity
from tpu_ray.core.text import name_hosts
from tpu_ray.gang.controller import GangController
from tpu_ray.gang.policies import Action, Failure, RetryPolicy, ScalingDecision, ScalingPolicy
from tpu_ray.gang.resizing import Resizer


@dataclass(frozen=True)
class Restart:
    """One that has been decided on."""

    wait_s: float
    scaling: ScalingDecision
    ranks: list[int]
    """The hosts to keep away from, if their slices are given up."""


class Recovery:
    """Keeps a run's history of failures, and restarts its gang. A failure during a restart is one more failure."""

    def __init__(self, gang: GangController, retry: RetryPolicy, scaling: ScalingPolicy) -> None:
        self.restarts = 0
        self.resizer = Resizer(gang)
        self._gang, self._retry, self._scaling = gang, retry, scaling
        self._started_at = gang.clock.now()
        self._history: list[Failure] = []

    @property
    def last_cause(self) -> Cause | None:
        return self._history[-1].cause if self._history else None

    @property
    def allows_preemption(self) -> bool:
        """Whether one more would be followed by a restart."""
        furthest_step = self._history[-1].furthest_step if self._history else 0
        return self._retry.decide([*self._history, Failure(Cause.PREEMPTED, furthest_step, "", preempted=True)]).retry

    @property
    def steady_s(self) -> float:
        return self._scaling.steady_s(self._history, self._gang.clock.now())

    def plan(self, error: GangError, furthest_step: int, saved_step: int = 0) -> Restart:
        """Raises if the run is not to go on."""
        gang, diagnosis = self._gang, error.diagnosis
        if not gang.holds_slice:  # The wait for another one has run out.
            raise error
        failure, gone = self._describe(diagnosis, furthest_step, saved_step)
        self._history.append(failure)
        decision = self._retry.decide(self._history)
        if self.resizer.newcomers and not decision.retry:
            return self._without_newcomers(diagnosis)
        if not decision.retry:
            if not decision.reason or not self.restarts:
                raise error
            final = replace(diagnosis, summary=f"{diagnosis.summary}; {decision.reason}")
            raise GangError(final, [final, *error.findings[1:]]) from None
        self.restarts += 1
        scaling = self._scaling.decide(self._history, can_shrink=gang.spec.num_slices > self.resizer.sizes[0])
        where = f" on {name_hosts(diagnosis.hosts)}" if diagnosis.hosts else ""
        gang.observer.status(f"Restart {self.restarts} after {diagnosis.cause}{where}: {diagnosis.summary}")
        gang.observer.event("restart", number=self.restarts, action=scaling.action, diagnosis=diagnosis.to_json())
        return Restart(decision.wait_s, scaling, gone or gang.hosts.ranks_of([self._slice_to_blame(diagnosis)]))

    def restart(self, planned: Restart) -> None:
        gang = self._gang
        if planned.wait_s:
            gang.observer.status(f"Waiting {planned.wait_s:g} s before the restart")
            gang.clock.sleep(planned.wait_s)
        self._started_at = gang.clock.now()
        leaving = sorted(set(map(gang.hosts.slice_of, planned.ranks)))
        action, reason = planned.scaling.action, planned.scaling.reason
        if action is Action.MOVE or (action is Action.PREFER_MOVE and self.resizer.count_free() >= len(leaving)):
            names = ", ".join(gang.slices[index].name for index in leaving)
            doing = f"Giving up {names}" if gang.is_elastic else f"Moving to another {gang.spec.shape.name}"
            gang.observer.status(f"{doing}: {reason}")
            gang.avoid(planned.ranks)
            self.resizer.resize(leaving)
        gang.start()

    def has_recovered(self) -> None:
        """Nothing more is needed of the slices that were given up."""
        self._gang.release_leaving()
        self.resizer.announce()

    def _without_newcomers(self, diagnosis: Diagnosis) -> Restart:
        """What would end a run only ends its attempt to grow."""
        gang = self._gang
        self._history[-1] = replace(self._history[-1], hosts_gone=True)
        summary = f"the run goes on without the slice that it has just taken: {diagnosis.summary}"
        gang.observer.warning(replace(diagnosis, summary=summary, severity=Severity.WARNING))
        scaling = ScalingDecision(Action.MOVE, "the run could not start on it")
        return Restart(0, scaling, gang.hosts.ranks_of(self.resizer.newcomers))

    def _slice_to_blame(self, diagnosis: Diagnosis) -> int:
        """In doubt it is the last, which has joined most recently."""
        return self._gang.hosts.slice_of(max(diagnosis.hosts, default=self._gang.num_hosts - 1))

    def _describe(self, diagnosis: Diagnosis, furthest_step: int, saved_step: int) -> tuple[Failure, list[int]]:
        """Also gives the ranks whose hosts have gone, or are about to."""
        gang = self._gang
        notices = {} if diagnosis.permanent else gang.notices()
        gone = {rank for rank, notice in notices.items() if notice.takes_host}
        silent = gang.dispatcher.unreachable if gang.dispatcher else set(diagnosis.hosts)
        if diagnosis.cause is Cause.HOST_LOST or (diagnosis.cause is Cause.PREEMPTED and silent):
            gone.update(diagnosis.hosts)
        was_announced = bool(gone and gang.dispatcher and gang.dispatcher.maintenance)
        failure = Failure(
            diagnosis.cause,
            furthest_step,
            gang.slices[self._slice_to_blame(diagnosis)].members[0].node_id,
            preempted=diagnosis.cause is Cause.PREEMPTED or bool(notices) or was_announced,
            hosts_gone=bool(gone),
            permanent=diagnosis.permanent,
            saved_step=saved_step,
            ran_s=gang.clock.now() - self._started_at,
            time=gang.clock.now(),
        )
        return failure, sorted(gone)
