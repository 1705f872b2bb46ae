"""Watches for announced preemptions while steps run."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ray.exceptions import RayError

from tpu_ray.core.errors import Cause, Diagnosis
from tpu_ray.core.messages import PreemptionNotice
from tpu_ray.core.settings import setting
from tpu_ray.gang.controller import GangController

_POLL_S = 0.5


class PreemptionWatch:
    """Asks Ray's GCS from a thread of its own, so that no step waits for the answer."""

    def __init__(self, gang: GangController) -> None:
        self._gang, self._dispatcher = gang, gang.running()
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
            done.wait(_POLL_S)
