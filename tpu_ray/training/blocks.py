"""Cuts a sharded array into blocks of bounded size, which follow each other as in a file, and joins their parts."""

from dataclasses import dataclass
from math import prod

import numpy as np

from tpu_ray.frameworks.protocol import Pieces


@dataclass(frozen=True)
class Block:
    """What one host has of a block."""

    array_shape: tuple[int, ...]
    pieces: Pieces
    is_last: bool


def cut_block(array: Pieces, index: int, max_bytes: int) -> Block:
    # A host with no part of the array does not know its dtype, so all count with the widest usual one.
    bounds, is_last = _bounds(array.shape, index, max(1, max_bytes // 8))
    parts = []
    for place, part in array.parts:
        own = [range(*axis.indices(length)) for axis, length in zip(place, array.shape, strict=True)]
        shared = [range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in zip(own, bounds, strict=True)]
        if all(shared) or not part.size:
            parts.append((_within(shared, bounds), np.asarray(part[_within(shared, own)])))
    return Block(array.shape, Pieces(tuple(map(len, bounds)), parts), is_last)


def join_block(by_host: list[Block]) -> np.ndarray:
    shape, parts = by_host[0].pieces.shape, [part for host in by_host for part in host.pieces.parts]
    if (found := sum(part.size for _, part in parts)) != prod(shape):
        raise ValueError(f"The hosts sent {found} of a block's {prod(shape)} elements.")
    dtype = parts[0][1].dtype
    # NumPy's format has no bfloat16 or float8, and float32 holds them exactly.
    whole = np.empty(shape, dtype if dtype.type.__module__ == "numpy" else np.float32)
    for place, part in parts:
        whole[place] = part
    return whole


def _bounds(shape: tuple[int, ...], index: int, max_size: int) -> tuple[list[range], bool]:
    """One position on the leading axes, a stretch of the next, and all of the rest."""
    if prod(shape) <= max_size:
        return [range(length) for length in shape], True
    axis = next(axis for axis in range(len(shape)) if prod(shape[axis + 1 :]) <= max_size)
    stride = max_size // prod(shape[axis + 1 :])
    counts = (*shape[:axis], -(-shape[axis] // stride))
    *leading, stretch = map(int, np.unravel_index(index, counts))
    cut = range(shape[axis])[stretch * stride : (stretch + 1) * stride]
    bounds = [*(range(at, at + 1) for at in leading), cut, *map(range, shape[axis + 1 :])]
    return bounds, index == prod(counts) - 1


def _within(inner: list[range], outer: list[range]) -> tuple[slice, ...]:
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True))
