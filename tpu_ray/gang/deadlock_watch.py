"""Follows a call that may never end. It is told the time and what the hosts are doing."""

from tpu_ray.core.errors import Diagnosis
from tpu_ray.core.messages import HostView
from tpu_ray.core.settings import setting
from tpu_ray.diagnosis.deadlock import (
    diagnose_abandoned,
    diagnose_stuck_fork,
    has_stuck_fork,
    is_abandoned,
    stands_still,
)

_LOOKS = 8
_LEAST_PAUSE_S = 0.5


class DeadlockWatch:
    """Gives up once every look, for a whole deadline, has found the same wait."""

    def __init__(self, limit_s: float, now: float) -> None:
        self._limit_s, self._pause_s = limit_s, max(limit_s / _LOOKS, _LEAST_PAUSE_S)
        self._looked_at = self._since = now
        self._seen: list[HostView] = []

    def is_due(self, now: float) -> bool:
        return now - self._looked_at >= self._pause_s

    def look(self, views: list[HostView], now: float) -> Diagnosis | None:
        before, self._seen = self._seen, views if is_abandoned(views) or has_stuck_fork(views) else []
        if not (before and self._seen and stands_still(before, views, now - self._looked_at)):
            self._since = now
        self._looked_at = now
        if not (before and self._seen) or now - self._since < self._limit_s:
            return None
        if has_stuck_fork(views):
            return diagnose_stuck_fork(views, now - self._since)
        return diagnose_abandoned(views, now - self._since, setting("the timeout collective_s"))
