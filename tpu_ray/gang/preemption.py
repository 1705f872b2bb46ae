"""Watches for announced preemptions and maintenance while steps run."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ray.exceptions import RayError

from tpu_ray.core.errors import Cause, Diagnosis, Severity
from tpu_ray.core.messages import PreemptionNotice
from tpu_ray.core.settings import setting
from tpu_ray.gang.controller import GangController

_POLL_S = 0.5
# For this long, a node whose maintenance was announced is no better than the one that the run is on.
_MAINTENANCE_S = 2 * 3600


class PreemptionWatch:
    """Asks Ray's GCS from a thread of its own, so that no step waits for the answer.

    Maintenance may be announced an hour ahead, so it counts as a preemption only once other slices are free.
    """

    def __init__(self, gang: GangController, *, may_move: bool) -> None:
        self.expects_maintenance = False
        """It has been announced, and the run stays where it is."""
        self._gang, self._dispatcher, self._may_move = gang, gang.running(), may_move
        self._polled: dict[int, PreemptionNotice] = {}

    @contextmanager
    def polling(self) -> Iterator[None]:
        done = threading.Event()
        threading.Thread(target=self._poll, args=[done], name="tpu-ray-notices", daemon=True).start()
        try:
            yield
        finally:
            done.set()

    def preemption(self) -> Diagnosis | None:
        notices = self._dispatcher.notices | self._polled
        if not notices:
            return None
        summary = f"a preemption was announced: {notices[min(notices)].reason}"
        fix = f"Once there is a slice again, {setting('train again with resume=True')}."
        return Diagnosis(Cause.PREEMPTED, summary, fix, sorted(notices))

    def _poll(self, done: threading.Event) -> None:
        while not done.is_set():
            with suppress(RayError, RuntimeError):  # The gang may have been released meanwhile.
                self._polled |= self._gang.notices()
                self._look_at_maintenance()
            done.wait(_POLL_S)

    def _look_at_maintenance(self) -> None:
        gang, reasons = self._gang, dict(self._dispatcher.maintenance)
        if not reasons or self._polled:
            self.expects_maintenance = False
            return
        hosts, now = gang.hosts, gang.clock.now()
        if gang.dispatcher is not self._dispatcher:
            return
        known = [node for node, at in gang.maintenance_seen.items() if now - at < _MAINTENANCE_S]
        nodes = {hosts.nodes[rank].node_id for rank in reasons}
        gang.maintenance_seen |= dict.fromkeys(nodes, now)
        needed = len(set(map(hosts.slice_of, reasons)))
        if self._may_move and gang.provider.count_free(gang.spec.shape, [*gang.nodes_to_avoid(), *known]) >= needed:
            gang.avoid_nodes(known)
            moving = {rank: PreemptionNotice(reason, takes_host=True) for rank, reason in reasons.items()}
            self._dispatcher.notices.update(moving)
            return
        self.expects_maintenance = True
        if nodes.difference(known):
            summary = f"{reasons[min(reasons)]}; the run goes on here until then"
            fix = "When the host goes, the work since the last save is lost."
            gang.observer.warning(Diagnosis(Cause.PREEMPTED, summary, fix, sorted(reasons), severity=Severity.WARNING))
