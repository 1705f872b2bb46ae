"""What each variable has to be on one host of a given slice."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod

from tpu_ray.core.errors import InputError
from tpu_ray.diagnosis.checks.common import PodFacts
from tpu_ray.diagnosis.checks.stale import bounds_fit
from tpu_ray.slices import identity
from tpu_ray.slices.shape import resolve_slice


@dataclass(frozen=True)
class Misfit:
    """A variable whose value does not fit the slice."""

    name: str
    complaint: str
    """Goes on from the variable's name, and is the same on every host."""
    right_value: str | None = None
    """None where the variable is best left unset."""
    certain: bool = True


def misfits(values: Mapping[str, str], rank: int, pod: PodFacts) -> Iterator[Misfit]:
    yield from _place(values, rank, pod)
    yield from _peers(values, rank, pod)
    yield from _size(values, pod)


def _place(values: Mapping[str, str], rank: int, pod: PodFacts) -> Iterator[Misfit]:
    slice_index, worker_id = divmod(rank, pod.shape.hosts)
    for name, right, meaning in (
        ("TPU_WORKER_ID", worker_id, "the host's place in its slice"),
        ("CLOUD_TPU_TASK_ID", worker_id, "the host's place in its slice"),
        ("MEGASCALE_SLICE_ID", slice_index, "the index of the host's slice"),
        ("MEGASCALE_NUM_SLICES", pod.num_slices, "the number of slices reserved"),
    ):
        if name in values and identity.parse_number(values[name].strip()) != right:
            yield Misfit(name, f"is not {meaning}", str(right))


def _peers(values: Mapping[str, str], rank: int, pod: PodFacts) -> Iterator[Misfit]:
    hosts = pod.shape.hosts
    for name, parse, form, example in (
        ("TPU_WORKER_HOSTNAMES", identity.parse_hostnames, "host names without ports", "HOST0,HOST1,..."),
        ("TPU_PROCESS_ADDRESSES", identity.parse_addresses, "host:port", "HOST0:8471,HOST1:8471,..."),
    ):
        if name not in values:
            continue
        entries = parse(values[name])
        if entries is None:
            # A host on its own has no peers to find by it.
            yield Misfit(name, f"is not a comma-separated list of {form}", example, certain=hosts > 1)
        elif len(entries) != hosts:
            yield Misfit(name, f"does not have one entry for each host: a {pod.shape.name} has {hosts}", example)
        elif not pod.emulated and identity.has_repeats(values[name]):
            yield Misfit(name, "lists a host twice", example)

    addresses = identity.parse_addresses(values.get("TPU_PROCESS_ADDRESSES", ""))
    own_port = addresses[rank % hosts][1] if addresses and len(addresses) == hosts else None
    for name, default in (
        ("TPU_PROCESS_PORT", own_port or identity.LIBTPU_PORT),
        ("MEGASCALE_PORT", identity.MEGASCALE_PORT),
    ):
        if name in values and identity.parse_port(values[name]) is None:
            yield Misfit(name, "is not a port number", str(default))
    if own_port and identity.parse_port(values.get("TPU_PROCESS_PORT", "")) not in (None, own_port):
        yield Misfit("TPU_PROCESS_PORT", "is not the host's port in TPU_PROCESS_ADDRESSES", str(own_port))


def _size(values: Mapping[str, str], pod: PodFacts) -> Iterator[Misfit]:
    shape = pod.shape
    for names, right, what in (
        (identity.HOST_BOUNDS, shape.host_bounds, f"the hosts of a {shape.name}"),
        (identity.CHIP_BOUNDS, shape.chips_per_host_bounds, f"the chips of a {shape.name} host"),
    ):
        for name in names:
            if name in values and not bounds_fit(name, values[name], shape):
                # Without the prefix it is GKE's copy, and which of the two libtpu reads is not documented.
                yield Misfit(name, f"does not describe {what}", ",".join(map(str, right)), name.startswith("TPU_"))
    for name in identity.VISIBLE_CHIPS:
        if name in values and len(set(identity.parse_numbers(values[name]) or ())) < shape.chips_per_host:
            yield Misfit(name, "hides some of the host's chips")
    if "TPU_TOPOLOGY" in values:
        sides = identity.parse_numbers(values["TPU_TOPOLOGY"].lower(), "x")
        if sides is None or prod(sides) not in (shape.chips, shape.devices):
            yield Misfit("TPU_TOPOLOGY", f"is not a shape of a {shape.name}", shape.topology_name)
    if "TPU_ACCELERATOR_TYPE" in values:
        try:
            if resolve_slice(values["TPU_ACCELERATOR_TYPE"]).name != shape.name:
                yield Misfit("TPU_ACCELERATOR_TYPE", f"names another slice than {shape.name}", shape.accelerator_type)
        except InputError:
            yield Misfit("TPU_ACCELERATOR_TYPE", "is not a name that we know", shape.accelerator_type, certain=False)
