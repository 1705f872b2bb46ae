"""Variables that an earlier job left in a host's environment, and that a runtime is better off without."""

from math import prod

from tpu_ray.diagnosis.facts import HostFacts, Source, Variable
from tpu_ray.slices.identity import CHIP_BOUNDS, HOST_BOUNDS, VISIBLE_CHIPS, count_entries, parse_numbers
from tpu_ray.slices.shape import SliceShape
from tpu_ray.slices.wiring import JOINS_SLICES

_PER_PROCESS_BOUNDS = ("TPU_PROCESS_BOUNDS", "TPU_CHIPS_PER_PROCESS_BOUNDS")


def in_multislice(facts: HostFacts) -> bool:
    """Whether metadata joins the host's slice to others, as in a queued resource with several nodes."""
    return any(map(facts.in_metadata, JOINS_SLICES))


def _joined_afresh(facts: HostFacts, num_slices: int) -> bool:
    return num_slices > 1 or in_multislice(facts)


def stale_variables(facts: HostFacts, shape: SliceShape, num_slices: int) -> list[str]:
    """Those that are safe to clear. What the user set is never among them."""
    inherited = {name: each.value for name, each in facts.variables.items() if each.source is Source.ENVIRONMENT}
    stale = {name for name in inherited if name.startswith("MEGASCALE_") and not _joined_afresh(facts, num_slices)}

    # Only where a machine has more chips than its slice does a list of them mean something.
    if len(facts.device_files) <= shape.devices_per_host:
        stale.update(VISIBLE_CHIPS)

    # A host's bounds have to come from somewhere. On GKE nothing would take the place of a cleared one.
    has_metadata = any(variable.source is Source.METADATA for variable in facts.variables.values())
    for name in (*HOST_BOUNDS, *CHIP_BOUNDS) if has_metadata else _PER_PROCESS_BOUNDS:
        if inherited.get(name) and not bounds_fit(name, inherited[name], shape):
            stale.add(name)

    if addresses := inherited.get("TPU_PROCESS_ADDRESSES"):
        entries = count_entries(addresses)
        # From tpu7x on the platform writes this list, so a wrong one that names several hosts is a fault.
        if entries != shape.hosts and (entries == 1 or shape.generation.name != "tpu7x"):
            stale.update(("TPU_PROCESS_ADDRESSES", "TPU_PROCESS_PORT", "CLOUD_TPU_TASK_ID"))
    if inherited.get("CLOUD_TPU_TASK_ID") != str(facts.rank % shape.hosts):
        stale.add("CLOUD_TPU_TASK_ID")
    return sorted(stale & inherited.keys())


def live_variables(facts: HostFacts, shape: SliceShape, num_slices: int) -> dict[str, Variable]:
    """Those that will reach the runtime as they are now. An empty one counts as not set."""
    stale = stale_variables(facts, shape, num_slices)
    replaced = JOINS_SLICES if _joined_afresh(facts, num_slices) else ()
    return {
        name: variable
        for name, variable in facts.variables.items()
        if variable.value and name not in stale and (name not in replaced or variable.source is Source.USER)
    }


def bounds_fit(name: str, value: str, shape: SliceShape) -> bool:
    """By their product alone: how the platform orders the axes is not documented."""
    sides = parse_numbers(value)
    if sides is None or len(sides) not in (3, 4):
        return False
    return prod(sides) in ((shape.hosts,) if name in HOST_BOUNDS else (shape.chips_per_host, shape.devices_per_host))
