"""Compiles a workload's training step for a slice that isn't there. The calling process imports no framework."""

from typing import Any

from tpu_ray.core.errors import InputError
from tpu_ray.core.settings import setting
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
    devices = shape.devices * spec.num_slices
    if batch_size % devices:
        raise InputError(
            f"A batch of {batch_size} can't be split evenly over {devices} devices. "
            f"Use a multiple of {devices}, such as {setting('batch_size')}={batch_size + -batch_size % devices}."
        )
    measured = _measure(spec, "measure_step", shape, batch_size)
    return Fit(shape, spec.num_slices, batch_size, spec.sharded, **measured)


def state_bytes(spec: FitSpec, shapes: list[SliceShape]) -> list[int]:
    """Per device, on each of the slices. Compiles nothing, and takes JAX workloads only."""
    return list(_measure(spec, "measure_state", shapes))


def _measure(spec: FitSpec, function: str, *question: Any) -> Any:
    # Not the spec itself: arguments go through a file, and `env` may hold secrets.
    arguments = (spec.make_workload, spec.sharded, spec.seed, spec.num_slices, *question)
    module = _MEASURERS[spec.framework]
    return call_in_child(module, function, *arguments, python=spec.python, env=spec.env, timeout_s=spec.timeout_s)
