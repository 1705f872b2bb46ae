"""Drives the TPU compiler. Loads libtpu, so only the child process may import this."""

import re
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import topologies
from jax.sharding import PartitionSpec

from tpu_ray.core.errors import InputError
from tpu_ray.fit.flops import count_flops
from tpu_ray.fit.state import bytes_per_device, state_bytes_by_role
from tpu_ray.frameworks.jax.mesh import data_mesh, split_largest_axis
from tpu_ray.frameworks.jax.programs import Programs
from tpu_ray.slices.shape import SliceShape
from tpu_ray.workload import Rows, Workload

# Whatever it calls them, the first two figures include the step's arguments.
_WHOLE_STEP = re.compile(r"(?:required for HLO temporaries \(|memory space hbm\. Used )([\d.]+)([BKMGTPE])")
_ONE_ARRAY = re.compile(r"Allocation \(size=(\d+)\) would exceed memory .*?space=hbm", re.DOTALL)
_MAX_ERROR = 2000


def devices_of(shape: SliceShape, num_slices: int = 1) -> list[Any]:
    """Devices that can be compiled for, but not run on."""
    try:
        import libtpu  # noqa: F401
    except ImportError as error:
        raise InputError(
            f'Predicting memory needs the TPU compiler, libtpu ({error}). On x86-64 Linux: pip install ".[fit]"'
        ) from None
    options: dict[str, Any] = {"chips_per_host_bounds": shape.chips_per_host_bounds, "num_slices": num_slices}
    if shape.generation.name == "v4":
        # Otherwise each of a chip's two cores is a device, with half the memory.
        options["chip_config_name"] = "megacore"
    return topologies.get_topology_desc(f"{shape.generation.name}:{shape.topology_name}", "tpu", **options).devices


def measure_step(
    make_workload: Callable[[], Workload], sharded: bool, seed: int, num_slices: int, shape: SliceShape, batch_size: int
) -> dict[str, Any]:
    """The measured fields of a `Fit`."""
    devices = devices_of(shape, num_slices)
    workload = make_workload()
    programs = Programs(workload, data_mesh(devices), seed=seed, batch_size=batch_size, sharded=sharded)
    row = workload.batch(Rows(seed, step=1, split="train", batch_size=batch_size, indices=(0,)))
    batch = programs.global_batch(row)
    lowered = programs.lower_step(row)
    with jax.sharding.use_abstract_mesh(programs.mesh.abstract_mesh):
        flops = count_flops(jax.make_jaxpr(workload.step)(programs.state, batch))

    limit, refusal = devices[0].device_memory_bytes_limit, ""
    try:
        analysis: Any = lowered.compile().memory_analysis()
        needed = analysis.peak_memory_in_bytes
    except jax.errors.JaxRuntimeError as error:
        needed = bytes_in_refusal(str(error), argument_bytes=bytes_per_device((programs.state, batch)))
        if needed is None:
            raise
        # The error rounds its figure, sometimes down to the limit.
        needed, refusal = max(needed, limit + 1), str(error)[:_MAX_ERROR]
    return {
        "fits": needed <= limit,
        "bytes_needed": needed,
        "bytes_limit": limit,
        **state_bytes_by_role(programs.state),
        "batch_bytes": bytes_per_device(batch),
        "flops_per_step": float(flops.count),
        "flops_lower_bound": flops.lower_bound,
        "compiler_error": refusal,
    }


def measure_state(
    make_workload: Callable[[], Workload], sharded: bool, seed: int, num_slices: int, shapes: list[SliceShape]
) -> list[int]:
    """The state's bytes per device on each of the slices, without compiling."""
    mesh = data_mesh(devices_of(shapes[0], num_slices))
    leaves = jax.tree.leaves(Programs(make_workload(), mesh, seed=seed, batch_size=mesh.size, sharded=False).state)

    def share(leaf: Any, devices: int) -> int:
        is_split = sharded and split_largest_axis(leaf.shape, devices) != PartitionSpec()
        return bytes_per_device(leaf) // (devices if is_split else 1)

    return [sum(share(leaf, shape.devices * num_slices) for leaf in leaves) for shape in shapes]


def bytes_in_refusal(message: str, argument_bytes: int) -> int | None:
    """What the compiler says that the step needs. None if it refused for another reason than HBM."""
    if match := _WHOLE_STEP.search(message):
        return round(float(match[1]) * 2 ** (10 * "BKMGTPE".index(match[2])))  # type: ignore[no-any-return]
    if match := _ONE_ARRAY.search(message):
        # The array may itself be one of the arguments, so the two can't be added.
        return max(int(match[1]), argument_bytes)
    return None
