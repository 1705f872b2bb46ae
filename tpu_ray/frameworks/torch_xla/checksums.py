"""A number for each tensor that changes if any bit of it does, however the tensor is sharded."""

import json
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tpu_ray.frameworks.torch_xla.state import HostCopy, TensorAt

MODULUS = 2**32
ODD = np.uint32(2654435761)

_WORDS = {1: torch.uint8, 2: torch.uint16}


def axis_weights(positions: slice, axis: int) -> NDArray[np.uint32]:
    """Odd, so that they lose no bit, and scrambled, so that moving a value changes the sum."""
    mixed = (np.arange(positions.start, positions.stop, dtype=np.uint32) * np.uint32(64) + np.uint32(axis + 1)) * ODD
    weights: NDArray[np.uint32] = (mixed ^ (mixed >> 15)) * ODD | np.uint32(1)
    return weights


def checksum(copy: HostCopy) -> int:
    """Of this host's parts. Those of all parts add up, modulo MODULUS, to that of the whole."""
    total = 0
    for index, part in copy.indexed():
        if part.numel():
            words = part.contiguous().reshape(-1).view(_WORDS.get(part.element_size(), torch.uint32)).numpy()
            words = words.astype(np.uint32, copy=False).reshape(*part.shape, -1)
            summed = words ^ (words >> 16)
            for axis, positions in enumerate((*index, slice(0, words.shape[-1]))):
                summed = np.einsum("i,i...->...", axis_weights(positions, axis), summed)
            total += int(summed)
    return total % MODULUS


def is_finite(copy: HostCopy) -> bool:
    if not (copy.dtype.is_floating_point or copy.dtype.is_complex):
        return True
    # torch has no isfinite for most kinds of float8.
    return all((part.float() if part.element_size() == 1 else part).isfinite().all() for part in copy.parts.values())


def as_tensor(value: Any) -> torch.Tensor:
    """A number as itself, and any other plain value as JSON in bytes. A pickle would differ from host to host."""
    if isinstance(value, float) or (isinstance(value, int) and abs(value) < 2**63):
        return torch.from_numpy(np.array(value))
    return torch.frombuffer(bytearray(json.dumps(value, default=_plain, skipkeys=True).encode()), dtype=torch.uint8)


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    return value.name if isinstance(value, TensorAt) else type(value).__name__
