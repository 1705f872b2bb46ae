"""Carries out what the policies decide."""

from dataclasses import dataclass, replace

from tpu_ray.core.errors import Cause, Diagnosis, GangError
from tpu_ray.core.text import name_hosts
from tpu_ray.gang.controller import GangController
from tpu_ray.gang.policies import Action, Failure, RetryPolicy, ScalingDecision, ScalingPolicy


@dataclass(frozen=True)
class Restart:
    """One that has been decided on."""

    wait_s: float
    scaling: ScalingDecision
    ranks_gone: list[int]


class Recovery:
    """Keeps a run's history of failures, and restarts its gang. A failure during a restart is one more failure."""

    def __init__(self, gang: GangController, retry: RetryPolicy, scaling: ScalingPolicy) -> None:
        self.restarts = 0
        self._gang, self._retry, self._scaling = gang, retry, scaling
        self._started_at = gang.clock.now()
        self._history: list[Failure] = []

    def plan(self, error: GangError, furthest_step: int, saved_step: int = 0) -> Restart:
        """Raises if the run is not to go on."""
        gang, diagnosis = self._gang, error.diagnosis
        if not gang.holds_slice:  # The wait for another one has run out.
            raise error
        failure, gone = self._describe(diagnosis, furthest_step, saved_step)
        self._history.append(failure)
        decision = self._retry.decide(self._history)
        if not decision.retry:
            if not decision.reason or not self.restarts:
                raise error
            final = replace(diagnosis, summary=f"{diagnosis.summary}; {decision.reason}")
            raise GangError(final, [final, *error.findings[1:]]) from None
        self.restarts += 1
        scaling = self._scaling.decide(self._history)
        where = f" on {name_hosts(diagnosis.hosts)}" if diagnosis.hosts else ""
        gang.observer.status(f"Restart {self.restarts} after {diagnosis.cause}{where}: {diagnosis.summary}")
        gang.observer.event("restart", number=self.restarts, action=scaling.action, diagnosis=diagnosis.to_json())
        return Restart(decision.wait_s, scaling, gone)

    def restart(self, planned: Restart) -> None:
        gang = self._gang
        if planned.wait_s:
            gang.observer.status(f"Waiting {planned.wait_s:g} s before the restart")
            gang.clock.sleep(planned.wait_s)
        self._started_at = gang.clock.now()
        if self._must_move(planned.scaling):
            gang.observer.status(f"Moving to another {gang.spec.shape.name}: {planned.scaling.reason}")
            gang.leave(planned.ranks_gone or range(gang.num_hosts))
            gang.spec = replace(gang.spec, num_slices=planned.scaling.num_slices)
            gang.reserve(replacing=True)
        gang.start()

    def _must_move(self, scaling: ScalingDecision) -> bool:
        gang = self._gang
        if scaling.action is Action.PREFER_MOVE:
            return gang.provider.count_free(gang.spec.shape, gang.nodes_to_avoid()) >= scaling.num_slices
        return scaling.action is Action.MOVE

    def _describe(self, diagnosis: Diagnosis, furthest_step: int, saved_step: int) -> tuple[Failure, list[int]]:
        """Also gives the ranks whose hosts have gone, or are about to."""
        gang = self._gang
        notices = {} if diagnosis.permanent else gang.notices()
        gone = {rank for rank, notice in notices.items() if notice.takes_host}
        silent = gang.dispatcher.unreachable if gang.dispatcher else set(diagnosis.hosts)
        if diagnosis.cause is Cause.HOST_LOST or (diagnosis.cause is Cause.PREEMPTED and silent):
            gone.update(diagnosis.hosts)
        failure = Failure(
            diagnosis.cause,
            furthest_step,
            gang.hosts.nodes[0].node_id,
            preempted=diagnosis.cause is Cause.PREEMPTED or bool(notices),
            hosts_gone=bool(gone),
            permanent=diagnosis.permanent,
            saved_step=saved_step,
            ran_s=gang.clock.now() - self._started_at,
        )
        return failure, sorted(gone)
