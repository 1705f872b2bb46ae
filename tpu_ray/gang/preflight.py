"""Gathers facts from every host at once, and runs the checks on them."""

import os
from dataclasses import dataclass

import ray

from tpu_ray.diagnosis.checks import run_checks, stale_variables, variables_table
from tpu_ray.diagnosis.checks.common import errors_first
from tpu_ray.diagnosis.checks.network import check_links, plan_links
from tpu_ray.diagnosis.facts import HostFacts
from tpu_ray.diagnosis.finding import Diagnosis
from tpu_ray.gang.hosts import Hosts
from tpu_ray.gang.launch import choose_coordinator
from tpu_ray.gang.spec import GangSpec
from tpu_ray.host.probes.chips import wait_for_release
from tpu_ray.host.probes.gather import gather_facts
from tpu_ray.host.probes.network import dial

# A job that has just ended may hold the chips for this long. A stranger is reported without waiting longer.
_RELEASE_S = 3


@dataclass(frozen=True)
class Preflight:
    facts: list[HostFacts]
    findings: list[Diagnosis]
    variables: str
    """A table, by host."""
    stale_variables: list[list[str]]
    """By rank: leftovers to keep from the runtime."""


def run_preflight(hosts: Hosts, spec: GangSpec) -> Preflight:
    live = hosts.reservation.slices[0]
    facts = _gather(hosts, spec)
    if "chips_free" not in spec.skip_checks and any(host.holders for host in facts):
        hosts.ask_all(lambda _, actor: actor.probe.remote(wait_for_release, _RELEASE_S))
        facts = _gather(hosts, spec)
    findings = run_checks(
        facts,
        live.shape,
        framework=spec.framework,
        num_slices=spec.num_slices,
        emulated=live.emulated,
        skip=spec.skip_checks,
    )
    if "network" not in spec.skip_checks:
        findings += _check_network(hosts, spec, facts)
    clearing = "variables" not in spec.skip_checks
    stale = [stale_variables(host, live.shape, spec.num_slices) if clearing else [] for host in facts]
    return Preflight(facts, errors_first(findings), variables_table(facts), stale)


def _gather(hosts: Hosts, spec: GangSpec) -> list[HostFacts]:
    own_address = ray.util.get_node_ip_address()
    return hosts.ask_all(
        lambda rank, actor: actor.probe.remote(
            gather_facts,
            rank,
            hosts.nodes[rank].address,
            user_env=dict(spec.env),
            python=spec.python,
            framework=spec.framework,
            advertised_tpus=hosts.nodes[rank].resources["TPU"],
            driver_pid=os.getpid() if hosts.nodes[rank].address == own_address else None,
        )
    )


def _check_network(hosts: Hosts, spec: GangSpec, facts: list[HostFacts]) -> list[Diagnosis]:
    live = hosts.reservation.slices[0]
    coordinator_rank, port = choose_coordinator(hosts, spec)
    plan = plan_links(
        facts,
        live.shape,
        framework=spec.framework,
        coordinator_rank=coordinator_rank,
        coordinator_port=port,
        num_slices=spec.num_slices,
        emulated=live.emulated,
    )
    taken = hosts.ask_all(lambda rank, actor: actor.listen.remote(hosts.nodes[rank].address, plan.ports_of(rank)))
    failed = hosts.ask_all(lambda rank, actor: actor.probe.remote(dial, plan.targets_of(rank)))
    hosts.ask_all(lambda rank, actor: actor.listen.remote("", []))
    return check_links(plan, dict(enumerate(failed)), dict(enumerate(taken)))
