"""Carries out what the retry policy decides."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from tpu_ray.cluster.survey import survey
from tpu_ray.core.errors import Cause, GangError
from tpu_ray.core.text import name_hosts
from tpu_ray.gang.controller import GangController
from tpu_ray.gang.policies import Action, Decision, Failure, RetryPolicy, decide

T = TypeVar("T")


class Recovery:
    def __init__(
        self,
        gang: GangController,
        policy: RetryPolicy,
        furthest_step: Callable[[], int],
        saved_step: Callable[[], int] = int,
    ) -> None:
        self.restarts = 0
        self._gang = gang
        self._policy = policy
        self._furthest_step, self._saved_step = furthest_step, saved_step
        self._started_at = time.monotonic()
        self._history: list[Failure] = []

    def run(self, work: Callable[[], T], on_failure: Callable[[], None] = lambda: None) -> T:
        """Calls `work` on new runtimes until it succeeds. A failure during recovery is one more failure."""
        recovering: tuple[Decision, list[int]] | None = None
        while True:
            try:
                if recovering:
                    self._recover(*recovering)
                return work()
            except GangError as error:
                if not self._gang.holds_slice:  # The wait for another one has run out.
                    raise
                on_failure()
                recovering = self._decide(error)

    def _decide(self, error: GangError) -> tuple[Decision, list[int]]:
        gang, diagnosis = self._gang, error.diagnosis
        notices = {} if diagnosis.permanent else gang.notices()
        gone = {rank for rank, notice in notices.items() if notice.takes_host}
        silent = gang.dispatcher.unreachable if gang.dispatcher else set(diagnosis.hosts)
        if diagnosis.cause is Cause.HOST_LOST or (diagnosis.cause is Cause.PREEMPTED and silent):
            gone.update(diagnosis.hosts)
        preempted = diagnosis.cause is Cause.PREEMPTED or bool(notices)
        slice_id = gang.hosts.nodes[0].node_id
        self._history.append(
            Failure(
                diagnosis.cause,
                self._furthest_step(),
                slice_id,
                preempted,
                hosts_gone=bool(gone),
                permanent=diagnosis.permanent,
                saved_step=self._saved_step(),
                ran_s=time.monotonic() - self._started_at,
            )
        )
        decision = decide(self._policy, self._history)
        if decision.action is Action.STOP:
            if not decision.reason or not self.restarts:
                raise error
            final = replace(diagnosis, summary=f"{diagnosis.summary}; {decision.reason}")
            raise GangError(final, [final, *error.findings[1:]]) from None
        self.restarts += 1
        where = f" on {name_hosts(diagnosis.hosts)}" if diagnosis.hosts else ""
        gang.observer.status(f"Restart {self.restarts} after {diagnosis.cause}{where}: {diagnosis.summary}")
        gang.observer.event("restart", number=self.restarts, action=decision.action, diagnosis=diagnosis.to_json())
        return decision, sorted(gone)

    def _recover(self, decision: Decision, gone: list[int]) -> None:
        gang = self._gang
        if decision.wait_s:
            gang.observer.status(f"Waiting {decision.wait_s:g} s before the restart")
            time.sleep(decision.wait_s)
        self._started_at = time.monotonic()
        if decision.action is Action.MOVE or (decision.action is Action.PREFER_MOVE and self._others_are_free()):
            gang.observer.status(f"Moving to another {gang.spec.shape.name}: {decision.reason}")
            gang.leave(gone or range(len(gang.hosts.nodes)))
            gang.reserve(replacing=True)
        gang.start()

    def _others_are_free(self) -> bool:
        spec = self._gang.spec
        slices = survey(self._gang.nodes_to_avoid())
        return sum(live.shape.name == spec.shape.name and live.state == "free" for live in slices) >= spec.num_slices
