"""A function for each assumption, under its name in docs/assumptions.md."""

from collections import Counter
from math import prod

from pipelines.assumptions.seen import Seen, Started, Trained
from pipelines.assumptions.verdict import DoesNotHold, NotChecked, on_every_host, result_of, unless
from tpu_ray.diagnosis.checks.common import Pod
from tpu_ray.diagnosis.checks.formats import misfits
from tpu_ray.diagnosis.checks.stale import live_variables
from tpu_ray.diagnosis.facts import HostFacts
from tpu_ray.diagnosis.finding import Cause
from tpu_ray.diagnosis.memory_report import by_host
from tpu_ray.slices.identity import LIBTPU_PORT, parse_addresses, parse_numbers, parse_port
from tpu_ray.slices.inventory import TOPOLOGY_LABEL, TpuNode, head_resource
from tpu_ray.slices.pci import DEVICE_IDS, files_per_chip
from tpu_ray.text import ranges, size

_EMULATED = "emulated: there is no libtpu"
_NOT_JAX = "another framework: use a JAX workload"
# The compiler keeps a little of a device's memory back, and prints its figure rounded.
_LEAST_HBM, _MOST_HBM = 0.995, 1.1


def identity(seen: Seen) -> str:
    unless(seen.shape.hosts == 1, "a slice of one host needs none")

    def lacking(host: HostFacts) -> list[str]:
        has_peers = host.value("TPU_WORKER_HOSTNAMES") or host.value("TPU_PROCESS_ADDRESSES")
        wanted = {"worker id": host.value("TPU_WORKER_ID"), "list of hosts": has_peers}
        return [host.metadata_error] if host.metadata_error else [f"no {what}" for what in wanted if not wanted[what]]

    def show(host: HostFacts) -> str:
        return ", ".join(lacking(host)) or f"from {host.variables['TPU_WORKER_ID'].source}"

    return on_every_host(seen.facts, lambda _, host: not lacking(host), show)


def variables(seen: Seen) -> str:
    pod = Pod(seen.facts, seen.shape, seen.framework, seen.num_slices, seen.emulated)

    def complaints(host: HostFacts) -> str:
        values = {name: each.value for name, each in live_variables(host, seen.shape, seen.num_slices).items()}
        return "; ".join(f"{misfit.name} {misfit.complaint}" for misfit in misfits(values, host.rank, pod))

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
    unless(len(seen.nodes) == 1, "there is one host")
    unless(seen.network is None, "skip_checks has network")
    if seen.network:
        raise DoesNotHold(seen.network[0].headline)
    return "every link was made"


def forked_runtime(seen: Seen) -> str:
    return f"{len(result_of(seen.started))} started {seen.framework}"


def devices(seen: Seen) -> str:
    return on_every_host(
        result_of(seen.started, its_own=False),
        lambda _, host: len(host.device_ids) == seen.shape.devices_per_host,
        lambda host: f"{len(host.device_ids)} local devices",
    )


def whole_slice(seen: Seen) -> str:
    unless(seen.emulated and seen.framework == "torch_xla", "emulated: torch_xla's hosts are not linked")
    started, total = result_of(seen.started, its_own=False), seen.shape.devices * seen.num_slices
    shown = on_every_host(started, lambda _, host: host.global_devices == total, lambda h: f"{h.global_devices} in all")
    ids = {device for host in started for device in host.device_ids}
    # torch_xla takes a device's number for its place in the mesh.
    if len(ids) != total or (seen.framework == "torch_xla" and ids != set(range(total))):
        raise DoesNotHold(f"the hosts' own devices are numbered {ranges(ids)}")
    return shown


def process_index(seen: Seen) -> str:
    indices = [host.process_index for host in result_of(seen.started, its_own=False)]
    shown = f"by rank: {', '.join(map(str, indices[:8]))}" + ", ..." * (len(indices) > 8)
    if sorted(indices) != list(range(len(indices))):
        raise DoesNotHold(shown)
    return shown


def _sum_is_right(sums: list[int], seen: Seen) -> str:
    right = seen.shape.devices_per_host * len(sums) * (len(sums) + 1) // 2
    return on_every_host(sums, lambda _, found: found == right, lambda found: f"the sum is {found}, of {right}")


def collective(seen: Seen) -> str:
    return _sum_is_right(result_of(seen.sums), seen)


def multislice(seen: Seen) -> str:
    unless(seen.num_slices == 1, "one slice: use num_slices=2")
    unless(seen.emulated, _EMULATED)
    unless(seen.framework != "jax", _NOT_JAX)

    def holds(rank: int, host: Started) -> bool:
        return set(host.slice_indices) == {rank // seen.shape.hosts}

    started = result_of(seen.started, its_own=False)
    return on_every_host(started, holds, lambda host: f"slice_index is {ranges(host.slice_indices) or 'missing'}")


def isolated(seen: Seen) -> str:
    unless(seen.shape.hosts == 1, "there is one host in a slice")
    return on_every_host(
        result_of(seen.isolated),
        lambda _, host: len(host.device_ids) == host.global_devices == seen.shape.devices_per_host,
        lambda host: f"{len(host.device_ids)} local devices, of {host.global_devices} in all",
    )


def libtpu_port(seen: Seen) -> str:
    unless(seen.emulated, _EMULATED)
    unless(seen.shape.hosts == 1, "there is one host in a slice")

    def holds(rank: int, ports: list[int]) -> bool:
        live = {
            name: each.value for name, each in live_variables(seen.facts[rank], seen.shape, seen.num_slices).items()
        }
        listed = parse_addresses(live.get("TPU_PROCESS_ADDRESSES", "")) or ()
        if len(listed) == seen.shape.hosts:
            return listed[rank % seen.shape.hosts][1] in ports
        return (parse_port(live.get("TPU_PROCESS_PORT", "")) or LIBTPU_PORT) in ports

    return on_every_host(result_of(seen.listening), holds, lambda ports: f"it listens on {ranges(ports) or 'no port'}")


def holder(seen: Seen) -> str:
    unless(seen.emulated, _EMULATED)
    started = result_of(seen.started, its_own=False)
    return on_every_host(
        result_of(seen.holders),
        lambda rank, found: [each.pid for each in found] == [started[rank].pid],
        lambda found: "; ".join(f"pid {each.pid} has {each.device}" for each in found) or "no holder can be seen",
    )


def usable_hbm(seen: Seen) -> str:
    unless(seen.emulated, _EMULATED)
    usable, hosts = seen.shape.hbm_bytes_per_device, by_host(result_of(seen.memory, its_own=False).devices).values()
    limits = [{reading.bytes_limit for reading in own} for own in hosts]
    unless(all(own == {None} for own in limits), "no device told its limit")
    return on_every_host(
        limits,
        lambda _, own: all(_LEAST_HBM * usable <= (limit or 0) <= _MOST_HBM * usable for limit in own),
        lambda own: f"the limit is {', '.join(sorted(map(size, own)))}, against {size(usable)}",
    )


def memory_in_use(seen: Seen) -> str:
    probe = result_of(seen.memory).probe
    unless(seen.emulated, _EMULATED)
    assert probe is not None
    rises = [
        min((after.bytes_used or 0) - (before.bytes_used or 0) for before, after in zip(*own, strict=True))
        for own in zip(by_host(probe.before).values(), by_host(probe.during).values(), strict=True)
    ]
    return on_every_host(
        rises,
        # Small arrays of an earlier call may be freed in between.
        lambda _, rise: rise > 0.9 * probe.num_bytes,
        lambda rise: f"it rose by {size(rise)} for an array of {size(probe.num_bytes)}",
    )


def metrics_port(seen: Seen) -> str:
    unless(seen.emulated, _EMULATED)
    hosts = result_of(seen.metrics)
    unless(None in hosts, "the runtime's Python lacks tpu-info")
    return on_every_host(
        [sum(None not in figures for figures in own or ()) for own in hosts],
        lambda _, count: count == seen.shape.devices_per_host,
        lambda count: f"it has figures for {count} devices",
    )


def _show_trained(trained: Trained) -> str:
    return f"loss {trained.loss!r}, checksum {', '.join(map(str, trained.checksums.values()))}"


def same_bits(seen: Seen) -> str:
    unless(seen.framework != "jax", _NOT_JAX)
    hosts = result_of(seen.trained)
    return on_every_host(hosts, lambda _, trained: trained == hosts[0], _show_trained)


def dead_peer(seen: Seen) -> str:
    death = result_of(seen.death)
    if death.diagnosis is None:
        raise DoesNotHold(f"the call returned, though host {death.victim} was killed")
    if (death.diagnosis.cause, death.diagnosis.hosts) != (Cause.HOST_CRASHED, [death.victim]):
        raise DoesNotHold(f"host {death.victim} was killed, and the diagnosis was {death.diagnosis.headline}")
    return death.diagnosis.headline


def chips_released(seen: Seen) -> str:
    release = result_of(seen.release)
    unless(seen.emulated, _EMULATED)
    return on_every_host(
        release.holders,
        lambda _, found: not found,
        lambda found: f"after {release.seconds:.1f} s, {found[0] if found else 'they were free'}",
    )


def restart(seen: Seen) -> str:
    return _sum_is_right(result_of(seen.sums_after_restart), seen)


def serialized_step(seen: Seen) -> str:
    unless(seen.framework != "jax", _NOT_JAX)
    again, first = result_of(seen.trained_after_restart), result_of(seen.trained, its_own=False)
    return on_every_host(again, lambda rank, trained: trained == first[rank], _show_trained)


def notice_keys(seen: Seen) -> str:
    unless(all(values is None for values in seen.notices), "no metadata server is asked, as on GKE and the emulator")
    return on_every_host(
        [values or {} for values in seen.notices],
        lambda _, values: values == {"instance/preempted": "FALSE", "instance/maintenance-event": "NONE"},
        lambda values: ", ".join(f"{key} is {value}" for key, value in values.items()) or "neither key is there",
    )


def preemption(seen: Seen) -> str:
    raise NotChecked("a preemption can't be provoked from a host")


def torch_launch(seen: Seen) -> str:
    raise NotChecked("it takes a script: run one that calls torch_xla.launch with `tpu-ray exec`")


JUDGEMENTS = (
    *(identity, variables, pci, device_files, ray_resources, ray_labels, open_ports),
    *(forked_runtime, devices, whole_slice, process_index, collective),
    *(multislice, isolated, libtpu_port, holder, torch_launch),
    *(usable_hbm, memory_in_use, metrics_port),
    *(same_bits, dead_peer, chips_released, restart, serialized_step, notice_keys, preemption),
)
