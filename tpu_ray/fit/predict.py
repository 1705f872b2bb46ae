"""Compiles a workload's training step for a slice that isn't there. The calling process imports no framework."""

from typing import Any

from tpu_ray.fit.process import call_in_child
from tpu_ray.fit.report import Fit
from tpu_ray.fit.spec import FitSpec, require_positive
from tpu_ray.slices.shape import SliceShape

_MEASURERS = {"jax": "tpu_ray.fit.compiler", "torch_xla": "tpu_ray.fit.torch_bound"}


def predict(spec: FitSpec, shape: SliceShape, batch_size: int) -> Fit:
    """A step that doesn't fit is an answer, not an error. A workload that raises is a `GangError` (user_error).

    For torch_xla nothing is compiled, and the answer is a lower bound.
    """
    require_positive(batch_size=batch_size)
    layout = spec.layout(shape)
    layout.require_even_batch(batch_size, shape.name)
    measured = _measure(spec, "measure_step", layout, shape, batch_size)
    mesh = dict(layout.axes) if layout.is_chosen else None
    return Fit(shape, spec.num_slices, batch_size, layout.shards_state, mesh=mesh, **measured)


def state_bytes(spec: FitSpec, shapes: list[SliceShape]) -> list[int | None]:
    """Per device, on each of the slices; None where a spec can't work. Compiles nothing, and is for JAX only."""
    return list(_measure(spec, "measure_state", [spec.layout(shape) for shape in shapes]))


def _measure(spec: FitSpec, function: str, *question: Any) -> Any:
    # Not the spec itself: arguments go through a file, and `env` may hold secrets.
    arguments = (spec.make_workload, spec.seed, *question)
    module = _MEASURERS[spec.framework]
    return call_in_child(module, function, *arguments, python=spec.python, env=spec.env, timeout_s=spec.timeout_s)
