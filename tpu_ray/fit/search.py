"""The largest batch and the smallest slice. Estimates only choose what to compile; every answer has been compiled."""

from collections.abc import Callable, Iterable, Mapping
from math import isqrt
from typing import Any

from tpu_ray.errors import InputError
from tpu_ray.fit.predict import JAX_COMPILER, predict, require_positive
from tpu_ray.fit.process import COMPILE_TIMEOUT_S, call_in_child
from tpu_ray.fit.report import Fit
from tpu_ray.slices.generations import GENERATIONS
from tpu_ray.slices.shape import SliceShape, shapes_of
from tpu_ray.text import size
from tpu_ray.workload import Workload

Progress = Callable[[str], None]

MOST_ROWS_PER_DEVICE = 2**20
# Up to this many rows a device the largest batch is exact, and beyond it within one part in this many.
_PRECISION = 100


def largest_batch(
    make_workload: Callable[[], Workload],
    shape: SliceShape,
    *,
    sharded: bool,
    seed: int = 0,
    num_slices: int = 1,
    python: str | None = None,
    env: Mapping[str, str] | None = None,
    timeout_s: float = COMPILE_TIMEOUT_S,
    progress: Progress = lambda _: None,
) -> Fit | None:
    """None if even one row a device is too much. `timeout_s` is for each compile."""
    job = _Job(make_workload, sharded, seed, num_slices, progress, python=python, env=env, timeout_s=timeout_s)
    [state_bytes] = job.state_bytes([shape])
    if state_bytes > shape.hbm_bytes_per_device:
        progress(f"No batch fits on {shape.name}: the state alone takes {size(state_bytes)} a device.")
        return None
    tried: dict[int, Fit] = {}
    while rows := next_rows(tried):
        tried[rows] = job.compile(shape, rows * shape.devices * num_slices)
    if MOST_ROWS_PER_DEVICE in tried and tried[MOST_ROWS_PER_DEVICE].fits:
        progress(f"The search goes no further than {MOST_ROWS_PER_DEVICE} rows a device.")
    return max((fit for fit in tried.values() if fit.fits), key=lambda fit: fit.batch_size, default=None)


def next_rows(tried: Mapping[int, Fit]) -> int | None:
    """The rows a device to compile next, given those compiled so far, in order. None once the largest is known."""
    if not tried:
        return 1
    low = max((rows for rows, fit in tried.items() if fit.fits), default=0)
    high = min((rows for rows, fit in tried.items() if not fit.fits), default=MOST_ROWS_PER_DEVICE + 1)
    step = max(1, low // _PRECISION)
    if high - low <= step and (high in tried or low == MOST_ROWS_PER_DEVICE):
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
    make_workload: Callable[[], Workload],
    *,
    batch_size: int,
    sharded: bool,
    generations: Iterable[str] = tuple(GENERATIONS),
    seed: int = 0,
    num_slices: int = 1,
    python: str | None = None,
    env: Mapping[str, str] | None = None,
    timeout_s: float = COMPILE_TIMEOUT_S,
    progress: Progress = lambda _: None,
) -> dict[str, Fit | None]:
    """For each generation, the smallest slice that fits among those whose devices divide the batch, or None."""
    require_positive(batch_size=batch_size)
    job = _Job(make_workload, sharded, seed, num_slices, progress, python=python, env=env, timeout_s=timeout_s)
    candidates = {}
    for name in generations:
        if name not in GENERATIONS:
            raise InputError(f"There is no TPU generation {name!r}. The generations: {', '.join(GENERATIONS)}.")
        candidates[name] = [s for s in shapes_of(GENERATIONS[name]) if batch_size % (s.devices * num_slices) == 0]
    shapes = [shape for own in candidates.values() for shape in own]
    state_bytes = dict(zip(shapes, job.state_bytes(shapes) if shapes else [], strict=True))

    smallest: dict[str, Fit | None] = {}
    for name, own in candidates.items():
        smallest[name] = _first_that_fits(job, {shape: state_bytes[shape] for shape in own}, batch_size)
        if smallest[name] is None:
            progress(f"No {name} slice whose devices divide a batch of {batch_size} is large enough.")
    return smallest


def _first_that_fits(job: "_Job", state_bytes: Mapping[SliceShape, int], batch_size: int) -> Fit | None:
    beyond_state = 0
    """What all the devices of a slice needed beyond the state, in the last compile. More devices at best share it."""
    for shape, state in state_bytes.items():
        least = state + beyond_state // shape.devices
        if least > shape.hbm_bytes_per_device:
            job.progress(f"Skipping {shape.name}: each device would need at least {size(least)}.")
            continue
        fit = job.compile(shape, batch_size)
        if fit.fits:
            return fit
        beyond_state = (fit.bytes_needed - fit.state_bytes) * shape.devices
    return None


class _Job:
    """What stays the same through a search."""

    def __init__(
        self,
        make_workload: Callable[[], Workload],
        sharded: bool,
        seed: int,
        num_slices: int,
        progress: Progress,
        **process: Any,
    ) -> None:
        require_positive(num_slices=num_slices, timeout_s=process["timeout_s"])
        self.progress = progress
        self._make_workload = make_workload
        self._settings: dict[str, Any] = {"num_slices": num_slices, "sharded": sharded, "seed": seed}
        self._process = process

    def state_bytes(self, shapes: list[SliceShape]) -> list[int]:
        self.progress("Sizing the state.")
        arguments = (self._make_workload, shapes, *self._settings.values())
        return list(call_in_child(JAX_COMPILER, "measure_state", *arguments, **self._process))

    def compile(self, shape: SliceShape, batch_size: int) -> Fit:
        self.progress(f"Compiling a batch of {batch_size} for {shape.name}.")
        fit = predict(self._make_workload, shape, batch_size=batch_size, **self._settings, **self._process)
        self.progress(str(fit))
        return fit
