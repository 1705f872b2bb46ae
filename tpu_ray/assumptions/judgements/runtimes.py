"""How runtimes start, find their devices and join up."""

from tpu_ray.assumptions.judgements.hosts import live_values
from tpu_ray.assumptions.seen import RuntimeFacts, Seen
from tpu_ray.assumptions.verdict import (
    DoesNotHold,
    NotChecked,
    needs_jax,
    needs_libtpu,
    not_checked_if,
    on_every_host,
    result_of,
)
from tpu_ray.core.text import ranges
from tpu_ray.slices.identity import LIBTPU_PORT, parse_addresses, parse_port


def forked_runtime(seen: Seen) -> str:
    return f"{len(result_of(seen.started))} started {seen.framework}"


def devices(seen: Seen) -> str:
    return on_every_host(
        result_of(seen.started, its_own=False),
        lambda _, host: len(host.device_ids) == seen.shape.devices_per_host,
        lambda host: f"{len(host.device_ids)} local devices",
    )


def whole_slice(seen: Seen) -> str:
    not_checked_if(seen.emulated and seen.framework == "torch_xla", "emulated: torch_xla's hosts are not linked")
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


def sum_is_right(sums: list[int], seen: Seen) -> str:
    right = seen.shape.devices_per_host * len(sums) * (len(sums) + 1) // 2
    return on_every_host(sums, lambda _, found: found == right, lambda found: f"the sum is {found}, of {right}")


def collective(seen: Seen) -> str:
    return sum_is_right(result_of(seen.sums), seen)


def multislice(seen: Seen) -> str:
    not_checked_if(seen.num_slices == 1, "one slice: use num_slices=2")
    needs_libtpu(seen)
    needs_jax(seen)

    def holds(rank: int, host: RuntimeFacts) -> bool:
        return set(host.slice_indices) == {rank // seen.shape.hosts}

    started = result_of(seen.started, its_own=False)
    return on_every_host(started, holds, lambda host: f"slice_index is {ranges(host.slice_indices) or 'missing'}")


def isolated(seen: Seen) -> str:
    not_checked_if(seen.shape.hosts == 1, "there is one host in a slice")
    return on_every_host(
        result_of(seen.isolated),
        lambda _, host: len(host.device_ids) == host.global_devices == seen.shape.devices_per_host,
        lambda host: f"{len(host.device_ids)} local devices, of {host.global_devices} in all",
    )


def libtpu_port(seen: Seen) -> str:
    needs_libtpu(seen)
    not_checked_if(seen.shape.hosts == 1, "there is one host in a slice")

    def holds(rank: int, ports: list[int]) -> bool:
        live = live_values(seen.facts[rank], seen)
        listed = parse_addresses(live.get("TPU_PROCESS_ADDRESSES", "")) or ()
        if len(listed) == seen.shape.hosts:
            return listed[rank % seen.shape.hosts][1] in ports
        return (parse_port(live.get("TPU_PROCESS_PORT", "")) or LIBTPU_PORT) in ports

    return on_every_host(result_of(seen.listening), holds, lambda ports: f"it listens on {ranges(ports) or 'no port'}")


def holder(seen: Seen) -> str:
    needs_libtpu(seen)
    started = result_of(seen.started, its_own=False)
    return on_every_host(
        result_of(seen.holders),
        lambda rank, found: [each.pid for each in found] == [started[rank].pid],
        lambda found: "; ".join(f"pid {each.pid} has {each.device}" for each in found) or "no holder can be seen",
    )


def torch_launch(seen: Seen) -> str:
    raise NotChecked("it takes a script: run one that calls torch_xla.launch with `tpu-ray exec`")
