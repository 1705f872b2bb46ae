"""Whether the hosts hold one state, and a finite one."""

import hashlib
import json
from collections.abc import Collection

from tpu_ray.core.errors import Cause, GangError
from tpu_ray.core.messages import StateCheck
from tpu_ray.diagnosis.agreement import diagnose_state
from tpu_ray.diagnosis.divergence import diverged_state
from tpu_ray.gang.worker_group import WorkerGroup
from tpu_ray.training.worker import TrainWorker


class StateChecker:
    """Compares the hosts' checksums, and keeps the latest."""

    def __init__(self) -> None:
        self.checksums: dict[str, int] = {}
        self.step = 0
        """The one that they are of."""
        self.exempt: frozenset[str] | None = None
        """The arrays that begin with NaN or infinity in them, as a mask or a best loss so far may by design."""

    @property
    def digest(self) -> str:
        return hashlib.sha256(json.dumps(self.checksums, sort_keys=True).encode()).hexdigest()

    def inspect(self, workers: WorkerGroup, step: int) -> StateCheck:
        """Raises if the hosts' copies differ."""
        return self._compare(workers.watched(TrainWorker.checksums).result(), step, workers.gang.spec.skip_checks)

    def check(self, workers: WorkerGroup, step: int) -> None:
        """Also raises if the state is not finite."""
        self.judge(workers.watched(TrainWorker.checksums).result(), step, workers.gang.spec.skip_checks)

    def judge(self, by_host: list[StateCheck], step: int, skipped: Collection[str]) -> None:
        """As `check`, for what the hosts have found already."""
        if non_finite := self._compare(by_host, step, skipped).non_finite:
            raise GangError(diverged_state(step, non_finite))

    def find_fault(self, workers: WorkerGroup, step: int) -> str | None:
        """What is wrong with a state that has come from the hosts' memory, if anything is."""
        before = self.checksums if step == self.step else None
        try:
            found = self.inspect(workers, step)
        except GangError as error:
            if error.diagnosis.cause is not Cause.HOSTS_INDEPENDENT:
                raise
            return "the hosts' copies differ"
        if before is not None and before != found.checksums:
            self.checksums = before
            return "its arrays do not have the checksums that they had"
        return f"{min(found.non_finite)} has NaN or infinity in it" if found.non_finite else None

    def _compare(self, by_host: list[StateCheck], step: int, skipped: Collection[str]) -> StateCheck:
        checksums = [host.checksums for host in by_host]
        if "state" not in skipped and (finding := diagnose_state(step, checksums)):
            raise GangError(finding)
        self.checksums, self.step = checksums[0], step
        non_finite = frozenset(name for host in by_host for name in host.non_finite if "finite" not in skipped)
        return StateCheck(self.checksums, non_finite.difference(self.exempt or ()))
