"""What the hosts show before any runtime starts."""

from collections import Counter
from math import prod

from tpu_ray.assumptions.seen import Seen
from tpu_ray.assumptions.verdict import DoesNotHold, not_checked_if, on_every_host
from tpu_ray.diagnosis.checks.common import PodFacts
from tpu_ray.diagnosis.checks.formats import misfits
from tpu_ray.diagnosis.checks.stale import live_variables
from tpu_ray.diagnosis.facts import HostFacts
from tpu_ray.slices.identity import parse_numbers
from tpu_ray.slices.inventory import TOPOLOGY_LABEL, TpuNode, head_resource
from tpu_ray.slices.pci import DEVICE_IDS, files_per_chip


def identity(seen: Seen) -> str:
    not_checked_if(seen.shape.hosts == 1, "a slice of one host needs none")

    def lacking(host: HostFacts) -> list[str]:
        has_peers = host.value("TPU_WORKER_HOSTNAMES") or host.value("TPU_PROCESS_ADDRESSES")
        wanted = {"worker id": host.value("TPU_WORKER_ID"), "list of hosts": has_peers}
        return [host.metadata_error] if host.metadata_error else [f"no {what}" for what in wanted if not wanted[what]]

    def show(host: HostFacts) -> str:
        return ", ".join(lacking(host)) or f"from {host.variables['TPU_WORKER_ID'].source}"

    return on_every_host(seen.facts, lambda _, host: not lacking(host), show)


def live_values(host: HostFacts, seen: Seen) -> dict[str, str]:
    return {name: each.value for name, each in live_variables(host, seen.shape, seen.num_slices).items()}


def variables(seen: Seen) -> str:
    pod = PodFacts(seen.facts, seen.shape, seen.framework, seen.num_slices, seen.emulated)

    def complaints(host: HostFacts) -> str:
        found = misfits(live_values(host, seen), host.rank, pod)
        return "; ".join(f"{misfit.name} {misfit.complaint}" for misfit in found)

    on_every_host([complaints(host) for host in seen.facts], lambda _, found: not found, str)
    return f"they describe a {seen.shape.name}"


def _fits(count: int, expected: int, seen: Seen) -> bool:
    """A slice of one host may be a part of its machine."""
    return count == expected or (count > expected and seen.shape.hosts == 1)


def _files_per_host(seen: Seen) -> int:
    return seen.shape.chips_per_host * files_per_chip(seen.shape.generation.name)


def pci(seen: Seen) -> str:
    wanted = DEVICE_IDS[seen.shape.generation.name]
    return on_every_host(
        seen.pci_ids,
        lambda _, ids: _fits(ids.count(wanted), _files_per_host(seen), seen),
        lambda ids: ", ".join(f"{count} x {name}" for name, count in Counter(ids).most_common()) or "no Google device",
    )


def device_files(seen: Seen) -> str:
    return on_every_host(
        [host.device_files for host in seen.facts],
        lambda _, files: _fits(len(files), _files_per_host(seen), seen),
        lambda files: f"{len(files)} files" + "".join(f", such as /dev/{f.rpartition('dev/')[2]}" for f in files[:1]),
    )


def ray_resources(seen: Seen) -> str:
    shape, head = seen.shape, head_resource(seen.shape)

    def holds(_: int, node: TpuNode) -> bool:
        counts = node.resources.get("TPU") in (shape.chips_per_host, shape.devices_per_host)
        return counts and (head in node.resources) == (node.worker_id == 0)

    return on_every_host(
        seen.nodes,
        holds,
        lambda node: f"TPU: {node.resources.get('TPU', 0):g}, {'with' if head in node.resources else 'without'} {head}",
    )


def ray_labels(seen: Seen) -> str:
    return on_every_host(
        [node.labels.get(TOPOLOGY_LABEL, "missing") for node in seen.nodes],
        lambda _, label: prod(parse_numbers(label, "x") or (0,)) == seen.shape.chips,
        lambda label: f"the topology is {label}",
    )


def open_ports(seen: Seen) -> str:
    not_checked_if(len(seen.nodes) == 1, "there is one host")
    not_checked_if(seen.network is None, "skip_checks has network")
    if seen.network:
        raise DoesNotHold(seen.network[0].headline)
    return "every link was made"
