"""Puts a slice through what tpu_ray does to it, and judges nothing."""

import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from tpu_ray.assumptions import on_host
from tpu_ray.assumptions.seen import Death, OnMesh, Release, RuntimeFacts, Seen, Stored, Trained, Trial, Waiting
from tpu_ray.core.errors import Diagnosis, GangError
from tpu_ray.core.messages import HostView
from tpu_ray.diagnosis.deadlock import waits_for_peers
from tpu_ray.frameworks.protocol import Shard
from tpu_ray.gang.actors import probe
from tpu_ray.gang.calls import per_host
from tpu_ray.gang.controller import GangController
from tpu_ray.gang.device_checks import measure
from tpu_ray.gang.preflight import run_preflight
from tpu_ray.host.probes.chips import chip_holders, pci_ids, wait_for_release
from tpu_ray.host.probes.network import listening_ports
from tpu_ray.host.probes.preemption import notice_values
from tpu_ray.runtime.context import sum_of_ranks
from tpu_ray.slices.wiring import ties_to_other_hosts

T = TypeVar("T")

_PROBE_BYTES = 16 * 2**20
_ARRIVAL_S, _WATCHED_S = 1, 3
# They rest on what is being tried, and so must not stand in its way.
_CHECKS_ON_TRIAL = ("tpu_count", "device_files", "devices")


def look_at_hosts(gang: GangController, bucket: str | None = None) -> Seen:
    spec, live = gang.spec, gang.slices[0]
    preflight = run_preflight(gang.hosts, spec)
    network = None if "network" in spec.skip_checks else [f for f in preflight.findings if f.check == "network"]
    hardware = gang.hosts.nodes, preflight.facts, gang.hosts.probe_all(pci_ids), gang.hosts.probe_all(notice_values)
    given = bucket, spec.timeouts.exit_s
    return Seen(live.shape, spec.num_slices, spec.framework, live.emulated, *hardware, network, *given)


def try_runtimes(gang: GangController, seen: Seen) -> None:
    """Fills `seen` in. Raises if preflight finds that no runtime could start."""
    gang.spec = replace(gang.spec, skip_checks=[*gang.spec.skip_checks, *_CHECKS_ON_TRIAL])
    gang.check()
    _Trials(gang, seen).run()


class _Trials:
    """One that stops the runtimes is followed by a new start, so that it does not take the others with it."""

    def __init__(self, gang: GangController, seen: Seen) -> None:
        self._gang, self._seen = gang, seen
        self._compiled: bytes | None = None
        self._shards: list[dict[Shard, bytes]] = []

    def run(self) -> None:
        gang, seen, running = self._gang, self._seen, self._while_running
        started = seen.started = _attempt(lambda: self._start_and(on_host.describe))
        if not isinstance(started, list):
            return
        seen.holders = running(lambda: gang.hosts.probe_all(chip_holders))
        seen.sums = running(lambda: self._call(sum_of_ranks))
        if gang.dispatcher and not gang.dispatcher.failure:  # Nothing that follows works without collectives.
            seen.listening = _attempt(lambda: _listening(gang, started))
            self._try_devices()
            seen.death = running(self._kill_one)
        seen.release = _attempt(self._stop)
        seen.sums_after_restart = _attempt(lambda: self._start_and(sum_of_ranks))
        if isinstance(seen.sums_after_restart, list):
            self._try_restarts()
        if gang.holds_slice and seen.shape.hosts > 1 and self._reserve_isolated():
            seen.isolated = _attempt(lambda: self._start_and(on_host.describe))

    def _try_devices(self) -> None:
        gang, seen, running = self._gang, self._seen, self._while_running
        seen.memory = running(lambda: measure(gang, _PROBE_BYTES))
        if not seen.emulated:  # Whatever has that port on this machine is not ours.
            seen.metrics = running(lambda: self._call(on_host.read_metrics))
        if gang.num_hosts > 1:
            seen.waiting = running(self._keep_waiting)
        if seen.framework == "jax":
            seen.trained, seen.on_mesh = running(self._train), running(self._train_on_mesh)
            seen.scratch = running(lambda: self._call(on_host.read_scratch))
            seen.kernel = running(lambda: self._call(on_host.run_kernel))
            seen.traced = running(lambda: self._call(on_host.trace_a_sum))
            seen.stored = running(self._use_bucket) if seen.bucket else None
        else:
            seen.summed_apart = running(lambda: self._call(on_host.sum_on_devices))

    def _try_restarts(self) -> None:
        seen, running = self._seen, self._while_running
        if self._compiled:
            seen.trained_after_restart = running(self._train)
        if self._shards:
            seen.from_snapshot = running(lambda: self._call(on_host.load_snapshot, per_host(self._shards)))
        seen.exit = running(self._stop)
        if seen.framework == "jax":
            seen.handled_sigterm = _attempt(lambda: self._as_script(on_host.handles_sigterm))
            seen.unknown_flag = _attempt(lambda: self._as_script(on_host.start_with_unknown_flag))
        if seen.num_slices > 1:
            seen.resized = _attempt(self._shrink_and_grow)

    def _call(self, function: Callable[..., T], *args: Any) -> list[T]:
        return self._gang.submit(function, *args, own_deadline="init_s").result()

    def _start_and(self, function: Callable[[], T]) -> list[T]:
        self._gang.start()
        return self._call(function)

    def _while_running(self, trial: Callable[[], T]) -> Trial[T]:
        gang = self._gang
        if gang.dispatcher is None or gang.dispatcher.failure:
            try:
                gang.start()
            except GangError:
                return None
        return _attempt(trial)

    def _as_script(self, function: Callable[[], T]) -> list[T]:
        """The runtimes leave it to the function to start the devices."""
        gang = self._gang
        gang.spec = replace(gang.spec, for_script=True)
        try:
            return self._start_and(function)
        finally:
            gang.spec = replace(gang.spec, for_script=False)

    def _train(self) -> list[Trained]:
        results = self._call(on_host.train, self._compiled)
        self._compiled = results[0][1]
        return [trained for trained, _ in results]

    def _train_on_mesh(self) -> list[OnMesh]:
        results = self._call(on_host.train_on_mesh)
        self._shards = [shards for _, shards in results]
        return [seen for seen, _ in results]

    def _use_bucket(self) -> Stored:
        name = f"assumptions-{uuid.uuid4().hex[:8]}"
        location, gang = f"{self._seen.bucket}/{name}", self._gang
        try:
            is_whole = gang.run_on_host(0, on_host.write_twice, location)
            results = self._call(on_host.save_and_restore, f"{location}/state")
        finally:
            removed = self._while_running(lambda: gang.run_on_host(0, on_host.remove_folder, self._seen.bucket, name))
        if isinstance(removed, Diagnosis):
            raise GangError(removed)
        return Stored([saved for saved, _ in results], [restored for _, restored in results], is_whole)

    def _keep_waiting(self) -> Waiting:
        """The others are inspected as the watchdog would, which also sends each its signal."""
        gang, late = self._gang, self._gang.num_hosts - 1
        gate = self._call(on_host.gate_file)[late]
        pending = gang.submit(on_host.sum_once_let_in, late, own_deadline="init_s")

        def look_after(seconds: float) -> tuple[float, list[HostView]]:
            time.sleep(seconds)
            answers = gang.hosts.ask_all(lambda _, actor: actor.inspect.remote())[:late]
            return time.monotonic(), [HostView(rank, *answer) for rank, answer in enumerate(answers)]

        (began, before), (ended, after) = look_after(_ARRIVAL_S), look_after(_WATCHED_S)
        gang.hosts.probe_one(late, Path.touch, gate)
        cpu_s = [[view.stack.cpu_s if view.stack else 0 for view in views] for views in (before, after)]
        shares = [(now - then) / (ended - began) for then, now in zip(*cpu_s, strict=True)]
        return Waiting(list(map(waits_for_peers, after)), shares, pending.result())

    def _kill_one(self) -> Death:
        victim = self._gang.num_hosts - 1
        try:
            self._call(on_host.die_or_wait, victim)
        except GangError as error:
            return Death(victim, error.diagnosis)
        return Death(victim, None)

    def _stop(self) -> Release:
        gang, began = self._gang, time.monotonic()
        gang.stop_runtimes("the trial is over")
        holders = gang.hosts.probe_all(wait_for_release, gang.spec.timeouts.chips_free_s)
        return Release(holders, time.monotonic() - began)

    def _shrink_and_grow(self) -> list[list[int]]:
        """The first slice goes, so that the others get new numbers and a new coordinator."""
        gang = self._gang
        gang.set_aside([0])
        fewer = self._start_and(sum_of_ranks)
        gang.release_leaving()
        gang.add_slices([1])
        return [fewer, self._start_and(sum_of_ranks)]

    def _reserve_isolated(self) -> bool:
        """It takes new actors, as a fork server keeps its variables. Another job may get the slice in between."""
        gang = self._gang
        env = {name: value for name, value in gang.spec.env.items() if not ties_to_other_hosts(name)}
        gang.spec = replace(gang.spec, isolated=True, env=env)
        gang.release()
        return _attempt(gang.reserve) is None


def _attempt(trial: Callable[[], T]) -> Trial[T]:
    try:
        return trial()
    except GangError as error:
        return error.diagnosis


def _listening(gang: GangController, started: list[RuntimeFacts]) -> list[list[int]]:
    return gang.hosts.ask_all(lambda rank, actor: probe(actor, listening_ports, started[rank].pid))
