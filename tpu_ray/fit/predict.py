"""Compiles a workload's training step for a slice that isn't there. The calling process imports no framework."""

from collections.abc import Callable, Mapping

from tpu_ray.errors import InputError
from tpu_ray.fit.process import COMPILE_TIMEOUT_S, call_in_child
from tpu_ray.fit.report import Fit
from tpu_ray.slices.shape import SliceShape
from tpu_ray.workload import Workload

JAX_COMPILER = "tpu_ray.fit.compiler"
_MEASURERS = {"jax": JAX_COMPILER, "torch_xla": "tpu_ray.fit.torch_bound"}


def require_positive(**values: float) -> None:
    for name, value in values.items():
        if not value > 0:
            raise InputError(f"{name} must be above 0, but is {value}.")


def predict(
    make_workload: Callable[[], Workload],
    shape: SliceShape,
    *,
    batch_size: int,
    sharded: bool,
    seed: int = 0,
    num_slices: int = 1,
    python: str | None = None,
    env: Mapping[str, str] | None = None,
    timeout_s: float = COMPILE_TIMEOUT_S,
    framework: str = "jax",
) -> Fit:
    """What a step of a workload needs. `make_workload` is called in a child process, run by `python` with `env`.

    A step that doesn't fit is an answer, not an error. A workload that raises is a `GangError` (user_error).
    For torch_xla nothing is compiled, and the answer is a lower bound.
    """
    require_positive(batch_size=batch_size, num_slices=num_slices, timeout_s=timeout_s)
    devices = shape.devices * num_slices
    if batch_size % devices:
        raise InputError(
            f"A batch of {batch_size} can't be split evenly over {devices} devices. "
            f"Use a multiple of {devices}, such as train.batch_size={batch_size + -batch_size % devices}."
        )
    job = (make_workload, shape, num_slices, batch_size, sharded, seed)
    measurer = _MEASURERS[framework]
    measured = call_in_child(measurer, "measure_step", *job, python=python, env=env, timeout_s=timeout_s)
    return Fit(shape, num_slices, batch_size, sharded, **measured)
