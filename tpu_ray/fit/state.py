"""Adds a state's bytes up by what they are for."""

from collections.abc import Sequence
from typing import get_args

from tpu_ray.frameworks.partitioning import Role, StateArray
from tpu_ray.slices.layout import PlacedArray


def state_bytes_by_role(arrays: Sequence[StateArray], placed: Sequence[PlacedArray]) -> dict[str, int]:
    """Per device, under the names that a `Fit` has for them."""
    shares = [(array.role, own.bytes_per_device) for array, own in zip(arrays, placed, strict=True)]
    return {f"{role}_bytes": sum(share for own, share in shares if own == role) for role in get_args(Role)}
