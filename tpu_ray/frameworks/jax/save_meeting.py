"""How the hosts agree on one save's outcome.

They meet through JAX's coordinator and never through the devices, so nothing here compiles or can interleave with a
step's collectives.
"""

import itertools
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import jax
import orbax.checkpoint as ocp

from tpu_ray.frameworks.background_save import failure_for_others
from tpu_ray.frameworks.protocol import SaveFailedElsewhere

_DONE = "done"

# Every host saves the same states in the same order, so these agree.
_save_numbers = itertools.count()


class Meeting:
    """Begins once all hosts are here. Each then reports to process 0, whose own report is the outcome."""

    def __init__(self, timeout_s: float) -> None:
        self._client = ocp.multihost.get_jax_distributed_client() if jax.process_count() > 1 else None
        self._timeout_s = timeout_s
        self._reported = False
        if self._client:
            with self._deadline_means("reached the save"):
                self._client.wait_at_barrier("tpu_ray/save", int(timeout_s * 1000))
        number = next(_save_numbers)
        self._prefix = f"tpu_ray/save/{number}/"
        self._deadline = time.monotonic() + timeout_s
        if self._client and jax.process_index() == 0:
            self._client.key_value_delete(f"tpu_ray/save/{number - 1}/")

    def remaining_s(self) -> float:
        return max(self._deadline - time.monotonic(), 0.001)

    def report(self, outcome: str = _DONE) -> None:
        if self._client and not self._reported:
            self._reported = True
            self._client.key_value_set(f"{self._prefix}{jax.process_index()}", outcome)

    def report_failure(self, error: Exception) -> None:
        echo = isinstance(error, SaveFailedElsewhere)
        self.report(str(error) if echo else failure_for_others(error))

    def await_reports(self, processes: Sequence[int]) -> None:
        outcomes = [self._outcome(process) for process in processes]
        if failures := [outcome for outcome in outcomes if outcome != _DONE]:
            raise SaveFailedElsewhere(failures[0])

    def _outcome(self, process: int) -> str:
        assert self._client
        with self._deadline_means("finished saving"):
            return str(self._client.blocking_key_value_get(f"{self._prefix}{process}", int(self.remaining_s() * 1000)))

    @contextmanager
    def _deadline_means(self, what: str) -> Iterator[None]:
        try:
            yield
        except jax.errors.JaxRuntimeError as error:
            if "DEADLINE_EXCEEDED" not in str(error):
                raise
            raise TimeoutError(f"Not every host has {what} after {self._timeout_s:g} s") from error
