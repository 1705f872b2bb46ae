"""Where a gang gets its hosts."""

from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager, ExitStack

import ray

from tpu_ray.cluster.head_watch import HeadWatch
from tpu_ray.cluster.ray_internals import draining_nodes
from tpu_ray.cluster.reservation import looking_for, reserve_slices
from tpu_ray.cluster.survey import survey
from tpu_ray.core.errors import Diagnosis
from tpu_ray.core.redaction import remember_env
from tpu_ray.gang.actors import ActorGroup
from tpu_ray.gang.spec import GangSpec
from tpu_ray.slices.inventory import LiveSlice
from tpu_ray.slices.shape import SliceShape


class SliceProvider:
    """All that a gang asks of Ray's head. It watches that head from its first reservation on."""

    def __init__(self, status: Callable[[str], None], on_head_lost: Callable[[Diagnosis], None]) -> None:
        self._status, self._on_head_lost = status, on_head_lost
        self._head_watch: HeadWatch | None = None

    @property
    def job_id(self) -> str:
        return str(ray.get_runtime_context().get_job_id())

    def reserve(
        self,
        spec: GangSpec,
        counts: Sequence[int],
        avoid: Callable[[], Collection[str]],
        *,
        replacing: bool,
        like: SliceShape | None,
    ) -> ActorGroup:
        """Takes slices as `reserve_slices` does, and starts an actor on each host. `avoid` gives ids of nodes."""
        remember_env(ray.get_runtime_context().runtime_env.get("env_vars", {}))
        self._head_watch = self._head_watch or HeadWatch(spec.timeouts.head_s, self._status, self._on_head_lost)
        reservations = reserve_slices(
            spec.shape, counts, spec.timeouts, self._status, avoid, replacing=replacing, like=like
        )
        with ExitStack() as undo:
            for reservation in reservations:
                undo.callback(reservation.release)
            actors = ActorGroup(reservations, spec)
            undo.pop_all()
        return actors

    def count_free(self, shape: SliceShape, avoid: Collection[str]) -> int:
        return sum(live.shape.name == shape.name and live.state == "free" for live in survey(avoid))

    def looking_for(
        self, like: SliceShape, count: int
    ) -> AbstractContextManager[Callable[[Collection[str]], list[LiveSlice]]]:
        return looking_for(like, count)

    def draining_nodes(self) -> set[str]:
        return draining_nodes()

    def close(self) -> None:
        if self._head_watch:
            self._head_watch.close()
