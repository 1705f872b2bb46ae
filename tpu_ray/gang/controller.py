"""A gang's life: reserve, check, start, restart, change slices, release. `Gang` is its public interface."""

import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from tpu_ray.core import transfer
from tpu_ray.core.clock import Clock
from tpu_ray.core.errors import Cause, Diagnosis, GangError, Severity, first_error
from tpu_ray.core.messages import PreemptionNotice
from tpu_ray.core.redaction import remember_all
from tpu_ray.diagnosis.agreement import diagnose_devices
from tpu_ray.diagnosis.checks.chips import held_by
from tpu_ray.diagnosis.failure import first_causes
from tpu_ray.diagnosis.memory_report import MemoryReport
from tpu_ray.gang.actors import ActorGroup
from tpu_ray.gang.calls import GangCall, Kind, PendingCall, SpawnedObjects, pack
from tpu_ray.gang.dispatcher import CallDispatcher
from tpu_ray.gang.local_code import LocalCode
from tpu_ray.gang.metrics import MeteredObserver
from tpu_ray.gang.observer import Observer
from tpu_ray.gang.output import HostOutput
from tpu_ray.gang.preflight import Preflight, run_preflight
from tpu_ray.gang.provider import SliceProvider
from tpu_ray.gang.runtime_config import runtime_configs
from tpu_ray.gang.spec import GangSpec
from tpu_ray.host.probes.chips import wait_for_release
from tpu_ray.host.probes.memory import host_memory
from tpu_ray.runtime.context import device_memory, on_host
from tpu_ray.runtime.main import start_framework, write_code
from tpu_ray.slices.inventory import LiveSlice

# A node that was announced for maintenance may survive it, and is fit for use again.
_AVOID_S = 300
_REHEARSED_LOSS_S = 10
_UNWIND_S = 10
_RELEASED = "The gang has been released. Reserve a new one."


class GangController:
    """Holds a gang's hosts and runtimes through restarts and moves. tpu_ray's own code calls this, not `Gang`."""

    def __init__(
        self, spec: GangSpec, observer: Observer, provider: SliceProvider | None = None, clock: Clock | None = None
    ) -> None:
        self.spec, self.clock = spec, clock or Clock()
        self.sizes = range(spec.min_slices or spec.num_slices, spec.num_slices + 1)
        """The numbers of slices that it was asked to work with. `spec` has the number that it holds."""
        self.leaving: list[tuple[ActorGroup, set[int]]] = []
        """Slices that have been set aside, each with its ranks that don't answer. Their snapshots can still be read."""
        self.provider = provider or SliceProvider(observer.status, lambda lost: self.on_head_lost(lost))
        self.observer = MeteredObserver(observer)
        self.objects = SpawnedObjects()
        self.dispatcher: CallDispatcher | None = None
        self.on_head_lost: Callable[[Diagnosis], None] = lambda lost: self.observer.warning(
            replace(lost, severity=Severity.WARNING)
        )
        """Called on a thread of its own. By default calls go on, as a server's should, for as long as Ray lets them."""
        self.maintenance_seen: dict[str, float] = {}
        """When each node last announced maintenance."""
        self._closing = threading.Event()
        self._hosts: ActorGroup | None = None
        self._preflight: Preflight | None = None
        self._output = HostOutput(observer.output)
        self._code = LocalCode()
        self._generation = 0
        self._avoid_until: dict[str, float] = {}

    @property
    def hosts(self) -> ActorGroup:
        if self._hosts is None:
            raise RuntimeError(_RELEASED)
        return self._hosts

    @property
    def slices(self) -> list[LiveSlice]:
        return self.hosts.slices

    @property
    def num_hosts(self) -> int:
        return len(self.hosts.nodes)

    @property
    def emulated(self) -> bool:
        return self.slices[0].emulated

    @property
    def holds_slice(self) -> bool:
        return self._hosts is not None

    @property
    def is_elastic(self) -> bool:
        return len(self.sizes) > 1

    def running(self) -> CallDispatcher:
        if self.dispatcher is None:
            raise RuntimeError("The gang has no runtimes. Call gang.restart()." if self._hosts else _RELEASED)
        return self.dispatcher

    def nodes_to_avoid(self) -> list[str]:
        return [node_id for node_id, until in list(self._avoid_until.items()) if until > self.clock.now()]

    def notices(self) -> dict[int, PreemptionNotice]:
        """Preemptions that have been announced, by rank. One host's takes the whole slice."""
        draining = self.provider.draining_nodes()
        drained = PreemptionNotice("Ray is draining its node", takes_host=True)
        ranks = [rank for rank, node in enumerate(self.hosts.nodes) if node.node_id in draining]
        return {**(self.dispatcher.notices if self.dispatcher else {}), **dict.fromkeys(ranks, drained)}

    def reserve(self) -> None:
        self.add_slices(self.sizes)
        if (held := self.spec.num_slices) < self.sizes[-1]:
            self.observer.status(f"Starting with {held} of {self.sizes[-1]} slices")

    def add_slices(self, counts: Sequence[int], *, replacing: bool = False) -> None:
        """As many as `reserve_slices` gives, ranked after those that are held. If any come, the runtimes end."""
        like = self._hosts.slices[0].shape if self._hosts else None
        added = self.provider.reserve(self.spec, counts, self.nodes_to_avoid, replacing=replacing, like=like)
        if added.nodes:
            self._hold(self._hosts.joined(added) if self._hosts else added)
            for secrets in self.hosts.ask_all(lambda _, actor: actor.inherited_secrets.remote()):
                remember_all(secrets)

    def set_aside(self, slices: Collection[int]) -> None:
        """Ends the runtimes, and goes on without these slices. They stay reserved until `release_leaving`."""
        if not slices:
            return
        hosts, dispatcher = self.hosts, self.dispatcher
        kept = [index for index in range(len(hosts.slices)) if index not in slices]
        try:
            self._hold(hosts.part(kept) if kept else None)
        finally:
            silent = dispatcher.unreachable if dispatcher else ()
            ranks = enumerate(hosts.ranks_of(slices))
            self.leaving.append((hosts.part(slices), {own for own, rank in ranks if rank in silent}))

    def release_leaving(self) -> None:
        while self.leaving:
            hosts, unreachable = self.leaving.pop()
            hosts.close(unreachable)

    def avoid(self, ranks: Collection[int]) -> None:
        """Keeps away from these hosts for a while, once they have been given up."""
        for rank in ranks:
            wait_s = _REHEARSED_LOSS_S if self.hosts.is_rehearsing_loss(rank) else _AVOID_S
            self.avoid_nodes([self.hosts.nodes[rank].node_id], wait_s)

    def avoid_nodes(self, node_ids: Collection[str], wait_s: float = _AVOID_S) -> None:
        self._avoid_until.update(dict.fromkeys(node_ids, self.clock.now() + wait_s))

    def release(self) -> None:
        """Gives all slices up. It can reserve again."""
        try:
            self.set_aside(range(len(self._hosts.slices) if self._hosts else 0))
        finally:
            self.release_leaving()

    def check(self) -> Preflight:
        """Runs once for each set of hosts. Raises, with all findings, if any is an error."""
        if self._preflight is None:
            self._preflight = run_preflight(self.hosts, self.spec)
            tables = {"variables": self._preflight.variables, "all_variables": self._preflight.all_variables}
            self.observer.event("preflight", **tables)
            for finding in self._preflight.findings:
                if finding.severity is Severity.WARNING:
                    self.observer.warning(finding)
        if error := first_error(self._preflight.findings):
            findings, self._preflight = self._preflight.findings, None
            raise GangError(error, findings)
        return self._preflight

    def start(self) -> None:
        """New runtimes on the hosts that are held, in place of any that run."""
        self._retire_runtimes()
        checked = self.check()
        stale = checked.stale_variables
        self._wait_for_chips()
        configs = runtime_configs(self.hosts, self.spec, checked.values, checked.in_multislice)
        self._generation += 1
        self._code = LocalCode(self.spec.bring)
        self.objects.forget()
        self.hosts.ask_all(lambda rank, actor: actor.start.remote(self._generation, configs[rank], stale[rank]))
        self.dispatcher = CallDispatcher(
            self.hosts, self._generation, self.spec.timeouts, self.observer, self._output, self.clock
        )
        seen = self.submit(start_framework, name="start", kind=Kind.START, own_deadline="init_s").result()
        if seen[0] is not None and "devices" not in self.spec.skip_checks:
            live = self.slices[0]
            platform = "cpu" if live.emulated else "tpu"
            if finding := diagnose_devices(seen, platform, live.shape.devices_per_host, isolated=self.spec.isolated):
                finding = replace(finding, check="devices")
                self.dispatcher.stop(finding)
                raise GangError(finding)
        self._send_code(self.dispatcher)

    def submit(
        self,
        function: Callable[..., Any],
        *args: Any,
        kwargs: dict[str, Any] | None = None,
        name: str | None = None,
        kind: Kind = Kind.PLAIN,
        timeout_s: float | None = None,
        own_deadline: str | None = None,
    ) -> PendingCall:
        hosts, dispatcher = self.hosts, self.running()
        if own_deadline:
            timeout_s = getattr(self.spec.timeouts, own_deadline)
        packed = pack(function, args, kwargs or {}, hosts, self.objects.reduce, timeout_s)
        name = name or getattr(function, "__name__", None) or type(function).__name__
        call = GangCall(name, packed, kind, timeout_s, own_deadline, released=self.objects.take_released())
        if kind is not Kind.START:
            self._send_code(dispatcher)
        dispatcher.submit(call)
        # Only the user's own call waits for its output to be shown.
        return PendingCall(call.future, (lambda: None) if kind is Kind.STEP or own_deadline else self._output.flush)

    def run(self, function: Callable[..., Any], *args: Any, name: str | None = None) -> list[Any]:
        """A call of tpu_ray's own, which always has a deadline."""
        return self.submit(function, *args, name=name, own_deadline="slow_phase_s").result()

    def run_on_host(self, rank: int, function: Callable[..., Any], *args: Any) -> Any:
        return self.run(on_host, rank, function, *args, name=function.__name__)[rank]

    def read_memory(self) -> MemoryReport:
        devices = [reading for host in self.run(device_memory) for reading in host]
        self.observer.memory(devices)
        return MemoryReport(devices, self.hosts.probe_all(host_memory))

    def stop_runtimes(self, why: str) -> None:
        if self.dispatcher:
            reason = Diagnosis(Cause.USER_ERROR, why, "Call gang.restart() to start new runtimes.")
            self.dispatcher.stop(reason, cleanly=True)

    def abort(self, reason: Diagnosis) -> None:
        """For another thread. Fails the calls, and gives the owner a while to tidy up as far as `close`."""
        if dispatcher := self.dispatcher:
            dispatcher.stop(reason)
            self._closing.wait(_UNWIND_S)

    def close(self) -> None:
        self._closing.set()
        try:
            self.release()
        finally:
            self.provider.close()
            self.observer.close()
            self._output.close()

    def _send_code(self, dispatcher: CallDispatcher) -> None:
        """Nobody waits for these calls: if one fails, so do all after it."""
        # Under the lock, so that no other thread's call gets ahead of the files that it needs.
        with self._code.lock:
            for chunk in map(transfer.read, transfer.split(self._code.unsent())):
                self.observer.event("code", chunk=chunk)
                packed = pack(write_code, (chunk,), {}, self.hosts, self.objects.reduce, None)
                dispatcher.submit(GangCall("write_code", packed, Kind.SETUP, self.spec.timeouts.actor_s, "actor_s"))

    def _hold(self, hosts: ActorGroup | None) -> None:
        self._hosts, self._preflight = hosts, None
        try:
            self.stop_runtimes(
                f"the gang {'changed its slices' if hosts else 'was released'} while this call was running"
            )
        finally:
            self.dispatcher = None
        if hosts:
            self.spec = replace(self.spec, num_slices=len(hosts.slices), min_slices=None)
            self.observer.placed(hosts.slices, self.provider.job_id)

    def _retire_runtimes(self) -> None:
        self.stop_runtimes("the gang was restarted while this call was running")
        self.dispatcher = None
        if self._generation:
            self.hosts.revive()

    def _wait_for_chips(self) -> None:
        """The kernel frees them seconds after their owner has gone, and libtpu does not try twice."""
        if "chips_free" in self.spec.skip_checks:
            return
        limit_s = self.spec.timeouts.chips_free_s
        holding = self.hosts.probe_all(wait_for_release, limit_s)
        hosts = zip(holding, self.check().facts, strict=True)
        if findings := first_causes(
            [replace(held_by(own[0], facts), check="chips_free") for own, facts in hosts if own]
        ):
            raise GangError(findings[0], findings)
