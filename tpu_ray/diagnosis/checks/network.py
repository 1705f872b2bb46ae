"""Which hosts have to reach which on what port, and who is to blame when they can't."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from tpu_ray.core.errors import Cause, Diagnosis, Severity
from tpu_ray.diagnosis.checks.common import error_if, errors_first, merge, shorten
from tpu_ray.diagnosis.checks.stale import live_variables
from tpu_ray.diagnosis.facts import HostFacts, Target
from tpu_ray.slices import identity
from tpu_ray.slices.shape import SliceShape

MAX_PEERS = 8
"""A slice of up to one more host than this has every pair tried."""

_COORDINATOR = "the coordinator"
_CHECK = "network"
_MAX_LISTED = 8

Link = tuple[int, Target]
"""The rank that dials, and what it dials."""


@dataclass(frozen=True)
class NetworkPlan:
    """Which ports each host is to listen on, and which it is to dial."""

    addresses: dict[int, str]
    targets: dict[int, list[Target]]
    ports: dict[int, dict[int, str]]
    """For each rank, what each of its ports is for."""

    def ports_of(self, rank: int) -> list[int]:
        return sorted(self.ports.get(rank, ()))

    def targets_of(self, rank: int) -> list[Target]:
        return list(self.targets.get(rank, ()))


def plan_links(
    facts: list[HostFacts],
    shape: SliceShape,
    *,
    framework: str | None,
    coordinator_rank: int,
    coordinator_port: int,
    num_slices: int,
    emulated: bool,
) -> NetworkPlan:
    addresses = {host.rank: host.address for host in facts}
    links: list[Link] = []
    if framework and len(facts) > 1:
        coordinator = Target(coordinator_rank, addresses[coordinator_rank], coordinator_port, _COORDINATOR)
        links += [(rank, coordinator) for rank in addresses]
    # Emulated hosts share one address, and run no libtpu.
    if not emulated:
        values = {
            host.rank: {name: variable.value for name, variable in live_variables(host, shape, num_slices).items()}
            for host in facts
        }
        links += _within_slices(values, addresses, shape.hosts)
        if num_slices > 1:
            links += _between_slices(values, addresses, shape.hosts, num_slices)
    plan = NetworkPlan(addresses, {}, {})
    for rank, target in links:
        plan.targets.setdefault(rank, []).append(target)
        plan.ports.setdefault(target.rank, {}).setdefault(target.port, target.purpose)
    return plan


def _within_slices(values: Mapping[int, Mapping[str, str]], addresses: Mapping[int, str], hosts: int) -> Iterator[Link]:
    for rank, own in values.items():
        listed = identity.parse_addresses(own.get("TPU_PROCESS_ADDRESSES", "")) or ()
        names = identity.parse_hostnames(own.get("TPU_WORKER_HOSTNAMES", "")) or ()
        for step in range(1, min(hosts, MAX_PEERS + 1)):
            worker_id = (rank + step) % hosts
            peer = rank - rank % hosts + worker_id
            if peer not in addresses:
                continue
            if len(listed) == hosts:
                host, port = listed[worker_id]
            else:
                host = names[worker_id] if len(names) == hosts else addresses[peer]
                port = identity.parse_port(values[peer].get("TPU_PROCESS_PORT", "")) or identity.LIBTPU_PORT
            yield rank, Target(peer, host, port, "libtpu")


def _between_slices(
    values: Mapping[int, Mapping[str, str]], addresses: Mapping[int, str], hosts: int, num_slices: int
) -> Iterator[Link]:
    """Each host dials MEGASCALE's coordinator, and its own counterpart in the next slice."""
    for rank in values:
        for peer in sorted({0, (rank + hosts) % (hosts * num_slices)} - {rank}):
            if peer in addresses:
                port = identity.parse_port(values[peer].get("MEGASCALE_PORT", "")) or identity.MEGASCALE_PORT
                yield rank, Target(peer, addresses[peer], port, "MEGASCALE")


def check_links(plan: NetworkPlan, failed: dict[int, list[Target]], taken: dict[int, list[int]]) -> list[Diagnosis]:
    findings = merge(_port_taken(plan, rank, port) for rank in sorted(taken) for port in taken[rank])
    broken: dict[tuple[str, bool], list[Link]] = defaultdict(list)
    for rank in sorted(failed):
        for target in failed[rank]:
            # Our listener was not on a taken port, so silence there says nothing about the network.
            if target.port not in taken.get(target.rank, ()):
                broken[target.purpose, target.unsure].append((rank, target))
    findings += [_unreachable(plan, links) for links in broken.values()]
    return errors_first(findings)


def _port_taken(plan: NetworkPlan, rank: int, port: int) -> Diagnosis:
    purpose = plan.ports.get(rank, {}).get(port, "the runtime")
    return Diagnosis(
        Cause.NETWORK_BLOCKED,
        f"Something else listens on the port that {purpose} needs.",
        f"See what it is with `sudo ss -ltnp 'sport = :{port}'` on host {rank}, and stop it if it is yours.",
        hosts=[rank],
        evidence=f"port {port} is in use",
        alternatives=[] if purpose == _COORDINATOR else [Cause.DEVICE_BUSY],
        # What libtpu does about a port in use is not documented.
        severity=error_if(purpose == _COORDINATOR),
        check=_CHECK,
    )


def _unreachable(plan: NetworkPlan, links: list[Link]) -> Diagnosis:
    rank, target = links[0]
    others = f", and {len(links) - 1} more such links fail" if len(links) > 1 else ""
    if target.unsure:
        fix = (
            f"A new pod's name can take a while to appear. If `getent hosts {target.host}` on host {rank} keeps "
            "finding nothing, correct TPU_WORKER_HOSTNAMES or the cluster's headless service."
        )
    else:
        fix = _open_the_port(plan, links)
    return Diagnosis(
        Cause.NETWORK_BLOCKED,
        f"Host {rank} can't reach host {target.rank} on port {target.port}, which {target.purpose} needs{others}.",
        fix,
        hosts=_blame(plan, links),
        evidence="\n".join(
            [f"host {a} -> host {b.rank} ({shorten(b.host)}:{b.port}): {b.error or 'failed'}" for a, b in links]
        ),
        alternatives=[Cause.BAD_ENVIRONMENT] if target.host != plan.addresses.get(target.rank) else [],
        severity=Severity.WARNING if target.unsure else Severity.ERROR,
        check=_CHECK,
    )


def _open_the_port(plan: NetworkPlan, links: list[Link]) -> str:
    ports = sorted({target.port for _, target in links})
    allowed = ",".join(f"tcp:{port}" for port in ports) if len(ports) <= _MAX_LISTED else f"tcp:{ports[0]}-{ports[-1]}"
    sources = sorted({plan.addresses[rank] for rank, _ in links})
    return (
        f"Allow it: `gcloud compute firewall-rules create tpu-ray-{ports[0]} --network=NETWORK --allow={allowed} "
        f"--source-ranges={','.join(sources) if len(sources) <= _MAX_LISTED else 'SUBNET_RANGE'}`. If the VPC "
        "allows it already, look at `sudo iptables -S` on both hosts, or `kubectl get networkpolicy` on GKE."
    )


def _blame(plan: NetworkPlan, links: list[Link]) -> list[int]:
    """A host that nobody reaches, or that reaches nobody. Failing that, both ends: either may have the firewall."""
    purpose = links[0][1].purpose
    tried = [
        (rank, target.rank)
        for rank, targets in plan.targets.items()
        for target in targets
        if target.purpose == purpose and target.rank != rank
    ]
    pairs = {(rank, target.rank) for rank, target in links}
    dialled = Counter(peer for _, peer in tried)
    reaching = {pair[0] for pair in tried if pair not in pairs}
    reached = {pair[1] for pair in tried if pair not in pairs}
    blamed = set()
    for rank, peer in pairs:
        if peer not in reached and dialled[peer] > 1:
            blamed.add(peer)
        elif rank not in reaching and peer in reached:
            blamed.add(rank)
        else:
            blamed.update((rank, peer))
    return sorted(blamed)
