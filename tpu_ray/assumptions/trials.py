"""Puts a slice through what tpu_ray does to it, and judges nothing."""

import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from tpu_ray.assumptions import on_host
from tpu_ray.assumptions.seen import Death, Release, RuntimeFacts, Seen, Trained, Trial
from tpu_ray.core.errors import GangError
from tpu_ray.gang.actors import probe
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
# They rest on what is being tried, and so must not stand in its way.
_CHECKS_ON_TRIAL = ("tpu_count", "device_files", "devices")


def look_at_hosts(gang: GangController) -> Seen:
    spec, live = gang.spec, gang.slices[0]
    preflight = run_preflight(gang.hosts, spec)
    network = None if "network" in spec.skip_checks else [f for f in preflight.findings if f.check == "network"]
    hardware = gang.hosts.nodes, preflight.facts, gang.hosts.probe_all(pci_ids), gang.hosts.probe_all(notice_values)
    return Seen(live.shape, spec.num_slices, spec.framework, live.emulated, *hardware, network)


def try_runtimes(gang: GangController, seen: Seen) -> None:
    """Fills `seen` in. Raises if preflight finds that no runtime could start."""
    gang.spec = replace(gang.spec, skip_checks=[*gang.spec.skip_checks, *_CHECKS_ON_TRIAL])
    gang.check()
    compiled: bytes | None = None

    def call(function: Callable[..., T], *args: Any) -> list[T]:
        return gang.submit(function, *args, own_deadline="init_s").result()

    def while_running(trial: Callable[[], T]) -> Trial[T]:
        return _attempt(trial) if gang.dispatcher and not gang.dispatcher.failure else None

    def start_and(function: Callable[[], T]) -> list[T]:
        gang.start()
        return call(function)

    def train() -> list[Trained]:
        nonlocal compiled
        results = call(on_host.train, compiled)
        compiled = results[0][1]
        return [trained for trained, _ in results]

    def kill_one() -> Death:
        victim = len(seen.nodes) - 1
        try:
            call(on_host.die_or_wait, victim)
        except GangError as error:
            return Death(victim, error.diagnosis)
        return Death(victim, None)

    def wait_for_chips() -> Release:
        gang.stop_runtimes("the trial is over")
        began = time.monotonic()
        return Release(
            gang.hosts.probe_all(wait_for_release, gang.spec.timeouts.chips_free_s), time.monotonic() - began
        )

    started = seen.started = _attempt(lambda: start_and(on_host.describe))
    if not isinstance(started, list):
        return
    seen.sums = while_running(lambda: call(sum_of_ranks))
    seen.holders = while_running(lambda: gang.hosts.probe_all(chip_holders))
    seen.listening = while_running(lambda: _listening(gang, started))
    seen.memory = while_running(lambda: measure(gang, _PROBE_BYTES))
    if not seen.emulated:  # Whatever has that port on this machine is not ours.
        seen.metrics = while_running(lambda: call(on_host.read_metrics))
    if seen.framework == "jax":
        seen.trained = while_running(train)
    seen.death = while_running(kill_one)
    seen.release = _attempt(wait_for_chips)
    seen.sums_after_restart = _attempt(lambda: start_and(sum_of_ranks))
    if compiled:
        seen.trained_after_restart = while_running(train)
    if seen.shape.hosts > 1 and _reserve_isolated(gang):
        seen.isolated = _attempt(lambda: start_and(on_host.describe))


def _reserve_isolated(gang: GangController) -> bool:
    """It takes new actors, as a fork server keeps its variables. Another job may get the slice in between."""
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
