"""One actor on each host of the slices that are reserved."""

import copy
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any, Self

import numpy as np
import ray
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tpu_ray.cluster.connection import MAX_DIALS, answers
from tpu_ray.cluster.reservation import Reservation
from tpu_ray.core.errors import Cause, Diagnosis, GangError
from tpu_ray.core.messages import Unreachable
from tpu_ray.core.redaction import secrets_in_env
from tpu_ray.diagnosis.failure import diagnose_failure, first_causes
from tpu_ray.gang.spec import GangSpec
from tpu_ray.host.actor import THREADS, HostActor, unmap
from tpu_ray.host.variables import REWRITTEN_BY_RAY
from tpu_ray.slices.inventory import LiveSlice

# One a second from every host, they would bury the calls in the dashboard's list of tasks.
ray.method(enable_task_events=False)(HostActor.poll)
_Actor = ray.remote(HostActor)
_CLOSE_TIMEOUT_S = 5
# A message to a host and its answer cost the driver under a millisecond.
_ROUND_S_PER_HOST = 0.004
_MIN_QUICK_S, _MAX_QUICK_S = 0.02, 0.25

Request = Callable[[int, Any], Any]
"""Given a rank and its actor, makes one remote call."""


def probe(actor: Any, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Starts one of our own functions in the actor. The dashboard lists it under the function's name."""
    return actor.probe.options(name=function.__name__).remote(function, *args, **kwargs)


def with_snapshots(actor: Any, method: Callable[..., Any], *args: Any) -> Any:
    """Starts a method of `HostSnapshots` in the actor."""
    return actor.with_snapshots.options(name=f"snapshots: {method.__name__}").remote(method, *args)


def _errors(outcomes: list[Any]) -> dict[int, Exception]:
    return {rank: outcome for rank, outcome in enumerate(outcomes) if isinstance(outcome, Exception)}


class ActorGroup:
    """The actors of some slices, by rank, and the ways to ask them things apart from calls."""

    def __init__(self, reservations: list[Reservation], spec: GangSpec) -> None:
        self.reservations, self._spec = reservations, spec
        self.nodes = [node for live in self.slices for node in live.members]
        self.handles = [self._create(rank) for rank in range(len(self.nodes))]
        self._rehearsed_losses: set[str] = set()

    @property
    def slices(self) -> list[LiveSlice]:
        return [reservation.live for reservation in self.reservations]

    def slice_of(self, rank: int) -> int:
        return rank // self.slices[0].shape.hosts

    def ranks_of(self, slices: Iterable[int]) -> list[int]:
        each = self.slices[0].shape.hosts
        return [rank for index in slices for rank in range(index * each, (index + 1) * each)]

    def part(self, slices: Collection[int]) -> Self:
        """The same actors, on these slices only, and ranked anew."""
        part, ranks = copy.copy(self), self.ranks_of(slices)
        part.reservations = [self.reservations[index] for index in slices]
        part.nodes, part.handles = [self.nodes[rank] for rank in ranks], [self.handles[rank] for rank in ranks]
        return part

    def joined(self, other: "ActorGroup") -> Self:
        whole = copy.copy(self)
        whole.reservations = self.reservations + other.reservations
        whole.nodes, whole.handles = self.nodes + other.nodes, self.handles + other.handles
        return whole

    @property
    def round_s(self) -> float:
        """How often all hosts can be asked something, with the driver still mostly idle."""
        return min(len(self.nodes) * _ROUND_S_PER_HOST, self._spec.timeouts.heartbeat_s / 4)

    def store(self, data: bytes) -> Any:
        """One copy for all hosts. As an array, which Ray maps into a reader where it would copy bytes."""
        ref = ray.put(np.frombuffer(data, np.uint8))
        unmap(ray.get(ref))
        return ref

    def get_if_quick(self, refs: list[Any]) -> list[Any] | None:
        """None unless all hosts answer at once."""
        try:
            return list(ray.get(refs, timeout=min(max(_MIN_QUICK_S, self.round_s), _MAX_QUICK_S)))
        except RayError:
            return None

    def revive(self) -> None:
        """Replaces actors that are dead or silent. Raises if their node has gone too."""
        outcomes = self.try_all(lambda _, actor: actor.ping.remote(), self._spec.timeouts.heartbeat_s)
        errors = _errors(outcomes)
        if lost := first_causes([f for f in self.diagnose(errors) if f.cause in (Cause.HOST_LOST, Cause.PREEMPTED)]):
            raise GangError(lost[0], lost)
        for rank in errors:
            self.kill(rank)
            self.handles[rank] = self._create(rank)

    def kill(self, rank: int) -> None:
        ray.kill(self.handles[rank])

    def rehearse_loss(self, index: int) -> None:
        """Ends the slice's actors, and has their nodes count as lost."""
        for rank in self.ranks_of([index]):
            self._rehearsed_losses.add(self.nodes[rank].node_id)
            self.kill(rank)

    def is_rehearsing_loss(self, rank: int) -> bool:
        return self.nodes[rank].node_id in self._rehearsed_losses

    def try_all(self, request: Request, timeout_s: float, leaving_out: Collection[int] = ()) -> list[Any]:
        """Each host's answer, or the exception that stands in for it."""
        refs = [None if rank in leaving_out else request(rank, actor) for rank, actor in enumerate(self.handles)]
        asked = [ref for ref in refs if ref is not None]
        ready = set(ray.wait(asked, num_returns=len(asked), timeout=timeout_s)[0] if asked else ())
        outcomes: list[Any] = []
        for ref in refs:
            try:
                outcomes.append(
                    ray.get(ref) if ref and ref in ready else TimeoutError(f"no answer within {timeout_s:g} s")
                )
            except RayError as error:
                outcomes.append(error)
        return outcomes

    def ask_all(self, request: Request, timeout_s: float | None = None) -> list[Any]:
        outcomes = self.try_all(request, timeout_s or self._spec.timeouts.actor_s)
        if findings := first_causes(self.diagnose(_errors(outcomes))):
            raise GangError(findings[0], findings)
        return outcomes

    def ask_one(self, rank: int, request: Request) -> Any:
        outcome = self.try_all(request, self._spec.timeouts.actor_s, set(range(len(self.nodes))) - {rank})[rank]
        if isinstance(outcome, Exception):
            raise GangError(self._diagnose(rank, outcome))
        return outcome

    def probe_all(self, function: Callable[..., Any], *args: Any) -> list[Any]:
        return self.ask_all(lambda _, actor: probe(actor, function, *args))

    def probe_one(self, rank: int, function: Callable[..., Any], *args: Any) -> Any:
        return self.ask_one(rank, lambda _, actor: probe(actor, function, *args))

    def diagnose(self, errors: Mapping[int, Exception]) -> list[Diagnosis]:
        """All at once, since dialling a VM that has gone takes seconds."""
        with ThreadPoolExecutor(MAX_DIALS) as pool:
            return list(pool.map(self._diagnose, errors.keys(), errors.values())) if errors else []

    def _diagnose(self, rank: int, error: Exception) -> Diagnosis:
        if isinstance(error, RayTaskError) or "ModuleNotFoundError" in str(error):
            fix = "Install the same tpu_ray on every host as on the driver, and check that host's disk and variables."
            return Diagnosis(Cause.BAD_ENVIRONMENT, "the host's actor failed", fix, [rank], str(error))
        if isinstance(error, ray.exceptions.RuntimeEnvSetupError):
            summary = "the job's runtime_env could not be set up"
            return Diagnosis(Cause.BAD_ENVIRONMENT, summary, "Correct the runtime_env.", [rank], str(error))
        node = self.nodes[rank]
        # Ray takes many seconds to declare a node dead, and its port tells at once.
        node_answers = not self.is_rehearsing_loss(rank) and answers(node.address, node.raylet_port)
        preempted = isinstance(error, RayActorError) and error.preempted
        return diagnose_failure(rank, Unreachable(str(error), node_answers, preempted), "")

    def close(self, unreachable: Collection[int]) -> None:
        """Killing an actor ends its runtime too. Asking first means that it has ended when this returns."""
        if not ray.is_initialized():
            return
        try:
            self.try_all(lambda _, actor: actor.close.remote(), _CLOSE_TIMEOUT_S, unreachable)
        finally:
            for actor in self.handles:
                with suppress(RayError, ValueError):
                    ray.kill(actor)
            self._rehearsed_losses.difference_update(node.node_id for node in self.nodes)
            for reservation in self.reservations:
                reservation.release()

    def _create(self, rank: int) -> Any:
        node, reservation = self.nodes[rank], self.reservations[self.slice_of(rank)]
        title = f"{reservation.live.name} worker {node.worker_id}"
        job_variables = ray.get_runtime_context().runtime_env.get("env_vars", {})
        rewritten = {name: job_variables[name] for name in REWRITTEN_BY_RAY if name in job_variables}
        secrets = [*self._spec.secrets, *secrets_in_env(job_variables)]
        return _Actor.options(
            name=title,
            # A name is unique in its namespace, and Ray may not have buried this host's last actor yet.
            namespace=f"tpu_ray-{uuid.uuid4().hex[:12]}",
            num_cpus=0,
            max_concurrency=THREADS,
            resources={"TPU": node.resources["TPU"]},
            scheduling_strategy=PlacementGroupSchedulingStrategy(
                reservation.group, rank % reservation.live.shape.hosts
            ),
        ).remote(title, self._spec.python, dict(self._spec.env), rewritten, secrets)
