"""Counts a traced program's FLOPs. XLA's own analysis counts a loop's body once, and needs a program that fits."""

from dataclasses import dataclass
from math import prod
from typing import Any

from jax.extend.core import jaxprs_in_params
from jax.interpreters.partial_eval import dce_jaxpr


@dataclass(frozen=True, order=True)
class Flops:
    """A count of floating-point operations, which may be only a lower bound."""

    count: int = 0
    lower_bound: bool = False
    """A loop of unknown length was counted once."""

    def __add__(self, other: "Flops") -> "Flops":
        return Flops(self.count + other.count, self.lower_bound or other.lower_bound)

    def __mul__(self, times: int) -> "Flops":
        return Flops(self.count * times, self.lower_bound)


def count_flops(jaxpr: Any, *, kernels: bool = True) -> Flops:
    """In matrix products and convolutions, which is what a chip's peak rate counts. Unused results are left out."""
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    return _of_jaxpr(dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0], kernels)


def _of_jaxpr(jaxpr: Any, kernels: bool) -> Flops:
    return sum((_of_equation(equation, kernels) for equation in jaxpr.eqns), Flops())


def _of_equation(equation: Any, kernels: bool) -> Flops:
    params = equation.params
    inner = [_of_jaxpr(jaxpr, kernels) for jaxpr in jaxprs_in_params(params)]
    once = sum(inner, Flops())
    match equation.primitive.name:
        case "dot_general":
            (contracted, _), _ = params["dimension_numbers"]
            return _products(equation.outvars[0].aval.size, equation.invars[0], contracted)
        case "ragged_dot_general":
            # Each element on the left meets one group of the right.
            numbers = params["ragged_dot_dimension_numbers"]
            (_, contracted), (_, batch) = numbers.dot_dimension_numbers
            left, right = equation.invars[:2]
            free = set(range(right.aval.ndim)) - {*contracted, *batch, *numbers.rhs_group_dimensions}
            return _products(left.aval.size, right, free)
        case "conv_general_dilated":
            # A dilated input, as in the backward pass of a strided convolution, is mostly holes.
            outputs = equation.outvars[0].aval.size // prod(params["lhs_dilation"])
            return _products(outputs, equation.invars[1], params["dimension_numbers"].rhs_spec[1:])
        case "scan":
            return once * int(params["length"])
        case "while":
            return Flops(once.count, lower_bound=once.count > 0)
        case "cond":
            return max(inner)
        case "shard_map":
            return once * prod(params["mesh"].shape[axis] for axis in params["newly_manual_axes"])
        case "pallas_call" if not kernels:
            return Flops()
        case "pallas_call":
            if params["cost_estimate"] is not None:
                return Flops(params["cost_estimate"].flops)
            grid = params["grid_mapping"].grid
            known = [side for side in grid if isinstance(side, int)]
            return once * prod(known) + Flops(lower_bound=len(known) < len(grid))
    return once


def _products(count: int, operand: Any, axes: Any) -> Flops:
    """A multiplication and an addition, `count` times for each position along the operand's axes."""
    return Flops(2 * count * prod(operand.aval.shape[axis] for axis in axes))
