"""Decides what follows once a host has raised, crashed or gone. It is told the time, and does nothing itself."""

from collections.abc import Sequence
from enum import Enum, auto

from tpu_ray.core.errors import Cause, Diagnosis
from tpu_ray.diagnosis.failure import first_causes
from tpu_ray.gang.calls import GangCall, Kind

# After one host raises, the others get this long to return; then they are taken to be stuck in a collective.
_GRACE_S = 2
# After a host complains about a peer, the peer's own failure gets this long to show.
_SECONDARY_GRACE_S = 4


class FailureDecision(Enum):
    """What the dispatcher is to do about the failures so far."""

    WAIT = auto()
    STOP = auto()
    SUSPECT_SILENT_HOSTS = auto()
    """Stop. Hosts have only complained about a peer, so the cause is among those that said nothing."""
    DRAIN = auto()
    """Those that returned may have left a collective on their devices that the others will never join. Find out."""
    FAIL_THE_CALL = auto()
    """And keep the runtimes."""


class FailureTracker:
    """Collects the hosts' failures, one each, until their cause is clear."""

    def __init__(self, num_hosts: int) -> None:
        self.by_rank: dict[int, Diagnosis] = {}
        self.runtime_gone = False
        self.since = 0.0
        self._num_hosts = num_hosts

    def __bool__(self) -> bool:
        return bool(self.by_rank)

    @property
    def findings(self) -> list[Diagnosis]:
        return first_causes(list(self.by_rank.values()))

    def add(self, rank: int, finding: Diagnosis, now: float) -> None:
        if not self.by_rank:
            self.since = now
        if rank not in self.by_rank or self.by_rank[rank].cause is Cause.PEER_FAILED:
            self.by_rank[rank] = finding

    def decide(self, calls: Sequence[GangCall], now: float) -> FailureDecision:
        """`calls` are those in flight, oldest first."""
        waited_s, everywhere = now - self.since, len(self.by_rank) == self._num_hosts
        if all(finding.cause is Cause.PEER_FAILED for finding in self.by_rank.values()):
            return (
                FailureDecision.SUSPECT_SILENT_HOSTS
                if waited_s > _SECONDARY_GRACE_S or everywhere
                else FailureDecision.WAIT
            )
        if self.runtime_gone or waited_s > _GRACE_S:
            return FailureDecision.STOP
        if not calls or len(calls[0].replies) < self._num_hosts:
            return FailureDecision.WAIT
        kinds = [call.kind for call in calls]
        has_secondary = any(finding.cause is Cause.PEER_FAILED for finding in self.by_rank.values())
        if has_secondary or kinds not in ([Kind.PLAIN], [Kind.PLAIN, Kind.DRAIN]):
            return FailureDecision.STOP
        if kinds == [Kind.PLAIN] and not everywhere:
            return FailureDecision.DRAIN
        return FailureDecision.FAIL_THE_CALL if len(calls[-1].replies) == self._num_hosts else FailureDecision.WAIT
