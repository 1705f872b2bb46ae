"""Drives the TPU compiler. Loads libtpu, so only the child process may import this."""

import re
from collections.abc import Callable
from math import prod
from typing import Any

import jax
from jax.experimental import topologies

from tpu_ray.core.errors import InputError
from tpu_ray.fit.flops import count_flops
from tpu_ray.fit.state import state_bytes_by_role
from tpu_ray.frameworks.batches import first_row
from tpu_ray.frameworks.jax.flags import compile_with
from tpu_ray.frameworks.jax.programs import Programs, trace_state
from tpu_ray.frameworks.jax.state import place_state, state_arrays
from tpu_ray.slices.layout import Layout
from tpu_ray.slices.shape import SliceShape
from tpu_ray.workload import Workload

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
    make_workload: Callable[[], Workload], seed: int, layout: Layout, shape: SliceShape, batch_size: int
) -> dict[str, Any]:
    """The measured fields of a `Fit`."""
    devices = devices_of(shape, layout.num_slices)
    workload = make_workload()
    programs = Programs(workload, layout, devices, seed=seed, batch_size=batch_size)
    row = first_row(workload, seed, batch_size)
    batch = programs.global_batch(row)
    lowered = programs.lower_step(row)
    with jax.sharding.use_abstract_mesh(programs.mesh.abstract_mesh):
        flops = count_flops(jax.make_jaxpr(workload.step)(programs.state, batch))

    limit, refusal = devices[0].device_memory_bytes_limit, ""
    try:
        analysis: Any = compile_with(lowered, programs.flags).memory_analysis()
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
        **state_bytes_by_role(state_arrays(programs.state), programs.placed),
        "batch_bytes": bytes_per_device(batch),
        "flops_per_step": float(flops.count),
        "flops_lower_bound": flops.lower_bound,
        "compiler_error": refusal,
    }


def measure_state(make_workload: Callable[[], Workload], seed: int, layouts: list[Layout]) -> list[int | None]:
    """The state's bytes per device with each layout, without compiling. Raises if its specs suit none."""
    workload, refusals = make_workload(), []
    state = trace_state(lambda: workload.init(seed), layouts[0])

    def held(layout: Layout) -> int | None:
        try:
            return sum(array.bytes_per_device for array in place_state(workload, state, layout))
        except InputError as refusal:
            refusals.append(refusal)
            return None

    found = list(map(held, layouts))
    if len(refusals) == len(layouts):
        raise refusals[0]
    return found


def bytes_per_device(tree: Any) -> int:
    """Of shapes with shardings."""
    return sum(prod(leaf.sharding.shard_shape(leaf.shape)) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def bytes_in_refusal(message: str, argument_bytes: int) -> int | None:
    """What the compiler says that the step needs. None if it refused for another reason than HBM."""
    if match := _WHOLE_STEP.search(message):
        return round(float(match[1]) * 2 ** (10 * "BKMGTPE".index(match[2])))  # type: ignore[no-any-return]
    if match := _ONE_ARRAY.search(message):
        # The array may itself be one of the arguments, so the two can't be added.
        return max(int(match[1]), argument_bytes)
    return None
