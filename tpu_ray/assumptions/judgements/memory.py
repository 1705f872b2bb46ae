"""What a device tells of its memory."""

import math

from tpu_ray.assumptions.seen import Seen
from tpu_ray.assumptions.verdict import needs_libtpu, not_checked_if, on_every_host, result_of
from tpu_ray.core.messages import DeviceMemory
from tpu_ray.core.text import size
from tpu_ray.diagnosis.memory_report import by_host

# The compiler keeps a little of a device's memory back, and prints its figure rounded.
_MIN_HBM, _MAX_HBM = 0.995, 1.1


def usable_hbm(seen: Seen) -> str:
    needs_libtpu(seen)
    usable, hosts = seen.shape.hbm_bytes_per_device, by_host(result_of(seen.memory, its_own=False).devices).values()
    limits = [{reading.bytes_limit for reading in own} for own in hosts]
    not_checked_if(all(own == {None} for own in limits), "no device told its limit")
    return on_every_host(
        limits,
        lambda _, own: all(_MIN_HBM * usable <= (limit or 0) <= _MAX_HBM * usable for limit in own),
        lambda own: f"the limit is {', '.join(sorted(map(size, own)))}, against {size(usable)}",
    )


def _in_arrays(reading: DeviceMemory) -> int:
    return (reading.bytes_used or 0) - (reading.bytes_reserved or 0)


def _counts_scratch_apart(stats: dict[str, int]) -> bool:
    """If in use included what is reserved, their sum would leave less than is free."""
    taken = stats.get("bytes_in_use", 0) + stats.get("bytes_reserved", 0)
    return taken + stats.get("largest_free_block_bytes", 0) <= stats.get("bytes_limit", math.inf)


def memory_in_use(seen: Seen) -> str:
    probe = result_of(seen.memory).probe
    needs_libtpu(seen)
    assert probe is not None
    if seen.scratch is not None:
        on_every_host(result_of(seen.scratch), lambda _, stats: _counts_scratch_apart(stats), str)
    rises = [
        min(_in_arrays(after) - _in_arrays(before) for before, after in zip(*own, strict=True))
        for own in zip(by_host(probe.before).values(), by_host(probe.during).values(), strict=True)
    ]
    return on_every_host(
        rises,
        # Small arrays of an earlier call may be freed in between.
        lambda _, rise: rise > 0.9 * probe.num_bytes,
        lambda rise: f"it rose by {size(rise)} for an array of {size(probe.num_bytes)}",
    )


def metrics_port(seen: Seen) -> str:
    needs_libtpu(seen)
    hosts = result_of(seen.metrics)
    not_checked_if(None in hosts, "the runtime's Python lacks tpu-info")
    return on_every_host(
        [sum(None not in figures for figures in own or ()) for own in hosts],
        lambda _, count: count == seen.shape.devices_per_host,
        lambda count: f"it has figures for {count} devices",
    )
