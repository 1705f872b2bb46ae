"""Shows how a state lies on its mesh, and warns of layouts that work but waste the slice."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from tpu_ray.core.errors import Cause, Diagnosis, Severity
from tpu_ray.core.settings import setting
from tpu_ray.core.text import columns, size
from tpu_ray.slices.layout import DATA, Layout, PlacedArray, plain_spec

_ROWS_SHOWN = 8
_LARGE_BYTES = 64 * 2**20
# Or it has this much, and this share of what a device holds.
_NOTICEABLE_BYTES, _NOTICEABLE_SHARE = 2**20, 0.1
_CONSTANT_BYTES, _CONSTANT_SHARE = 2**16, 0.05


def describe_layout(layout: Layout, arrays: Sequence[PlacedArray], *, whole: bool = False) -> str:
    """Unless `whole`, arrays that are alike share a row, and only the largest are listed."""
    total, held = sum(array.num_bytes for array in arrays), sum(array.bytes_per_device for array in arrays)
    slices = f" over {layout.num_slices} slices" * (layout.num_slices > 1)
    rows = f"rows are split over {' and '.join(layout.row_axes)}"
    lines = [f"Mesh {layout}{slices}; {rows}; each device holds {size(held)} of a state of {size(total)}"]
    groups = defaultdict(list)
    for array in arrays:
        groups[array.name if whole else (array.shape, array.spec)].append(array)
    ordered = sorted(groups.values(), key=lambda group: 0 if whole else -group[0].num_bytes * len(group))
    if whole or held < total:
        table = [["array", "shape", "spec", "per device"], *map(_row, ordered[: None if whole else _ROWS_SHOWN])]
        lines.append(columns(table))
    return "\n".join(lines)


def _row(group: list[PlacedArray]) -> list[str]:
    first = min(group, key=lambda array: (array.name.startswith("opt"), len(array.name), array.name))
    name = first.name + f" and {len(group) - 1} alike" * (len(group) > 1)
    spec = str(plain_spec(first.spec)).replace("'", "") if any(first.spec) else "whole"
    return [name, str(list(first.shape)), spec, size(sum(array.bytes_per_device for array in group))]


def diagnose_layout(layout: Layout, arrays: Sequence[PlacedArray]) -> Iterator[Diagnosis]:
    used = {axis for array in arrays for axes in array.spec for axis in axes}
    held = sum(array.bytes_per_device for array in arrays)
    least = min(_LARGE_BYTES, max(_NOTICEABLE_BYTES, held * _NOTICEABLE_SHARE))
    large = [array for array in arrays if array.bytes_per_device == array.num_bytes >= least]
    if large and layout.shards_state and layout.parts(layout.axes) > (layout.axes[DATA] if layout.is_chosen else 1):
        first = max(large, key=lambda array: (array.num_bytes, -len(array.name)))
        others = f", and so are {len(large) - 1} more" * (len(large) > 1)
        summary = f"{first.name}, {list(first.shape)} and {size(first.num_bytes)}, is whole on every device{others}"
        fix = "Give it a spec in partition_specs, or pad a dimension to a multiple of the axis that is to split it."
        yield _warning(Cause.HBM_EXHAUSTED, summary, fix)
    if idle := [axis for axis, length in layout.axes.items() if length > 1 and axis not in {*used, *layout.row_axes}]:
        summary = f"the axis {idle[0]} splits neither the rows nor any array, so its devices may repeat the same work"
        yield _warning(Cause.USER_ERROR, summary, "Name it in partition_specs, or give its devices to fsdp.")
    if layout.num_slices > 1 and DATA in used:
        summary = (
            "the state is split across slices, so weights cross the slow network between them at every step, "
            "and a slice that is lost takes its part of the snapshots along"
        )
        mesh = setting('mesh={"fsdp": -1}')
        yield _warning(
            Cause.USER_ERROR, summary, f"Set {mesh}, and name no `data` in a spec: only gradients then cross."
        )


def diagnose_constants(constant_bytes: int, state_bytes: int) -> Diagnosis | None:
    if constant_bytes < min(_LARGE_BYTES, max(_CONSTANT_BYTES, state_bytes * _CONSTANT_SHARE)):
        return None
    summary = (
        f"`init` uses {size(constant_bytes)} of ready-made arrays. They become constants in its program, "
        "which every host holds whole, compiles slowly and sends to every device"
    )
    fix = "Load weights in `warm_start(state)`, with tpu_ray.load_weights, and make random ones with jax.random."
    return _warning(Cause.USER_ERROR, summary, fix)


def _warning(cause: Cause, summary: str, fix: str) -> Diagnosis:
    return Diagnosis(cause, summary, fix, severity=Severity.WARNING)
