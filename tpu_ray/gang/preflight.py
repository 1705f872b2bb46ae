"""Gathers facts from every host at once, and runs the checks on them."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace

import ray

from tpu_ray.core.errors import Diagnosis
from tpu_ray.diagnosis.checks import run_checks, stale_variables, variables_table
from tpu_ray.diagnosis.checks.common import errors_first
from tpu_ray.diagnosis.checks.network import check_links, plan_links
from tpu_ray.diagnosis.checks.stale import in_multislice
from tpu_ray.diagnosis.facts import HostFacts, Source
from tpu_ray.gang.actors import ActorGroup, probe
from tpu_ray.gang.runtime_config import choose_coordinator
from tpu_ray.gang.spec import GangSpec
from tpu_ray.host.probes.chips import wait_for_release
from tpu_ray.host.probes.gather import complete, gather_briefly, hand_over
from tpu_ray.host.probes.network import dial
from tpu_ray.slices.identity import CHIP_BOUNDS
from tpu_ray.slices.wiring import ties_to_other_hosts

# A job that has just ended may hold the chips for this long. Any other holder is reported after that.
_RELEASE_S = 3


@dataclass(frozen=True)
class Preflight:
    """What the checks found on one set of hosts."""

    facts: list[HostFacts]
    findings: list[Diagnosis]
    variables: str
    """A table by host, on one screen."""
    all_variables: str
    stale_variables: list[list[str]]
    """By rank: leftovers to keep from the runtime."""
    in_multislice: bool = False
    """Metadata joins these hosts' slices to others, which the gang may not hold."""

    @property
    def values(self) -> list[Mapping[str, str]]:
        """By rank: the host's variables, without those."""
        return [
            {name: variable.value for name, variable in host.variables.items() if name not in stale}
            for host, stale in zip(self.facts, self.stale_variables, strict=True)
        ]


def run_preflight(hosts: ActorGroup, spec: GangSpec) -> Preflight:
    live = hosts.slices[0]
    facts = _gather(hosts, spec)
    if "chips_free" not in spec.skip_checks and any(host.holders for host in facts):
        hosts.probe_all(wait_for_release, _RELEASE_S)
        facts = _gather(hosts, spec)
    judged = [_as_isolated(host) for host in facts] if spec.isolated else facts
    findings = run_checks(
        judged,
        live.shape,
        framework=spec.framework,
        num_slices=spec.num_slices,
        emulated=live.emulated,
        skip=spec.skip_checks,
        isolated=spec.isolated,
    )
    if "network" not in spec.skip_checks and not spec.isolated:
        findings += _check_network(hosts, spec, facts)
    clearing = "variables" not in spec.skip_checks
    stale = [stale_variables(host, live.shape, spec.num_slices) if clearing else [] for host in judged]
    if spec.isolated:
        stale = [[*own, *filter(ties_to_other_hosts, host.variables)] for own, host in zip(stale, facts, strict=True)]
    tables = variables_table(facts), variables_table(facts, whole=True)
    return Preflight(facts, errors_first(findings), *tables, stale, any(map(in_multislice, facts)))


def _as_isolated(host: HostFacts) -> HostFacts:
    """What its runtime won't inherit can't be wrong."""
    kept = {
        name: variable
        for name, variable in host.variables.items()
        if variable.source is Source.USER or not (ties_to_other_hosts(name) or name in CHIP_BOUNDS)
    }
    return replace(host, variables=kept)


def _gather(hosts: ActorGroup, spec: GangSpec) -> list[HostFacts]:
    own_address = ray.util.get_node_ip_address()
    briefs = hosts.ask_all(
        lambda rank, actor: probe(
            actor,
            gather_briefly,
            rank,
            hosts.nodes[rank].address,
            user_env=dict(spec.env),
            python=spec.python,
            advertised_tpus=hosts.nodes[rank].resources["TPU"],
            driver_pid=os.getpid() if hosts.nodes[rank].address == own_address else None,
        )
    )
    return complete(
        briefs, lambda wanted: hosts.ask_all(lambda rank, actor: probe(actor, hand_over, wanted.get(rank, [])))
    )


def _check_network(hosts: ActorGroup, spec: GangSpec, facts: list[HostFacts]) -> list[Diagnosis]:
    live = hosts.slices[0]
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
    failed = hosts.ask_all(lambda rank, actor: probe(actor, dial, plan.targets_of(rank)))
    hosts.ask_all(lambda _, actor: actor.stop_listening.remote())
    return check_links(plan, dict(enumerate(failed)), dict(enumerate(taken)))
