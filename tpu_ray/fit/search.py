"""The largest batch and the smallest slice. Estimates only choose what to compile; every answer has been compiled."""

from collections.abc import Callable, Iterable, Mapping
from math import isqrt

from tpu_ray.core.errors import InputError
from tpu_ray.core.text import size
from tpu_ray.fit.predict import predict, state_bytes
from tpu_ray.fit.report import Fit
from tpu_ray.fit.spec import FitSpec, require_positive
from tpu_ray.slices.generations import GENERATIONS, Generation
from tpu_ray.slices.shape import SliceShape, shapes_of

Progress = Callable[[str], None]

MAX_ROWS_PER_DEVICE = 2**20
# Up to this many rows a device the largest batch is exact, and beyond it within one part in this many.
_PRECISION = 100


def largest_batch(spec: FitSpec, shape: SliceShape, progress: Progress) -> Fit | None:
    """None if even one row a device is too much."""
    state = _size_state(spec, [shape], progress)[shape]
    if state > shape.hbm_bytes_per_device:
        progress(f"No batch fits on {shape.name}: the state alone takes {size(state)} a device.")
        return None
    tried: dict[int, Fit] = {}
    while rows := next_rows(tried):
        tried[rows] = _compile(spec, shape, rows * spec.layout(shape).row_parts, progress)
    if MAX_ROWS_PER_DEVICE in tried and tried[MAX_ROWS_PER_DEVICE].fits:
        progress(f"The search goes no further than {MAX_ROWS_PER_DEVICE} rows a device.")
    return max((fit for fit in tried.values() if fit.fits), key=lambda fit: fit.batch_size, default=None)


def next_rows(tried: Mapping[int, Fit]) -> int | None:
    """The rows a device to compile next, given those compiled so far, in order. None once the largest is known."""
    if not tried:
        return 1
    low = max((rows for rows, fit in tried.items() if fit.fits), default=0)
    high = min((rows for rows, fit in tried.items() if not fit.fits), default=MAX_ROWS_PER_DEVICE + 1)
    step = max(1, low // _PRECISION)
    if high - low <= step and (high in tried or low == MAX_ROWS_PER_DEVICE):
        return None
    fit = tried[low]
    spare = fit.bytes_limit - fit.bytes_needed
    if high in tried:
        guess = low + spare * (high - low) // (tried[high].bytes_needed - fit.bytes_needed)
        # Near the limit the compiler trades time for memory, and needs stop growing in a line. Halving always ends.
        if len(tried) > 3 and len({fit.fits for fit in list(tried.values())[-2:]}) == 1:
            guess = isqrt(low * high)
    elif low == 1:
        # As if every temporary grew with the batch. Some don't, so this falls short.
        guess = low + spare // max(1, fit.bytes_needed - fit.state_bytes)
    else:
        per_row = (fit.bytes_needed - tried[1].bytes_needed) // (low - 1)
        guess = min(low + spare // max(1, per_row), 64 * low)
        # The same trade can make each next batch only just fit, so stride out.
        guess = max(guess, low + step * 4 ** max(0, len(tried) - 3))
    return min(max(guess, low + step), high - 1)


def smallest_slices(
    spec: FitSpec, batch_size: int, progress: Progress, generations: Iterable[Generation] = GENERATIONS.values()
) -> dict[str, Fit | None]:
    """For each generation, the smallest slice that fits among those that suit the mesh and the batch, or None."""
    require_positive(batch_size=batch_size)
    candidates = {
        generation.name: [shape for shape in shapes_of(generation) if _suits(spec, shape, batch_size)]
        for generation in generations
    }
    shapes = [shape for own in candidates.values() for shape in own]
    states = _size_state(spec, shapes, progress) if shapes else {}

    smallest: dict[str, Fit | None] = {}
    for name, own in candidates.items():
        smallest[name] = _first_that_fits(spec, {s: states[s] for s in own if s in states}, batch_size, progress)
        if smallest[name] is None:
            progress(f"No {name} slice whose devices divide a batch of {batch_size} is large enough.")
    return smallest


def _suits(spec: FitSpec, shape: SliceShape, batch_size: int) -> bool:
    try:
        return batch_size % spec.layout(shape).row_parts == 0
    except InputError:
        return False


def _first_that_fits(
    spec: FitSpec, states: Mapping[SliceShape, int], batch_size: int, progress: Progress
) -> Fit | None:
    # What all the devices of a slice needed beyond the state, in the last compile. More devices at best share it.
    beyond_state = 0
    for shape, state in states.items():
        least = state + beyond_state // shape.devices
        if least > shape.hbm_bytes_per_device:
            progress(f"Skipping {shape.name}: each device would need at least {size(least)}.")
            continue
        fit = _compile(spec, shape, batch_size, progress)
        if fit.fits:
            return fit
        beyond_state = (fit.bytes_needed - fit.state_bytes) * shape.devices
    return None


def _size_state(spec: FitSpec, shapes: list[SliceShape], progress: Progress) -> dict[SliceShape, int]:
    progress("Sizing the state.")
    held = dict(zip(shapes, state_bytes(spec, shapes), strict=True))
    return {shape: own for shape, own in held.items() if own is not None}


def _compile(spec: FitSpec, shape: SliceShape, batch_size: int, progress: Progress) -> Fit:
    progress(f"Compiling a batch of {batch_size} for {shape.name}.")
    fit = predict(spec, shape, batch_size)
    progress(str(fit))
    return fit
