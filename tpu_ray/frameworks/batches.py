"""Checks what a workload's `batch` gives."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from tpu_ray.workload import Rows, Workload


def map_arrays(function: Callable[[Any], Any], batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {key: map_arrays(function, value) for key, value in sorted(batch.items())}
    if isinstance(batch, tuple):
        items = [map_arrays(function, item) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else tuple(items)
    return function(batch)


def load_batch(workload: Workload, rows: Rows) -> Any:
    def checked(value: Any) -> np.ndarray:
        array = np.asarray(value)
        if array.dtype.kind in "OUS":
            raise TypeError(
                f"A batch holds arrays of numbers, alone or in dicts and tuples, not {type(value).__name__}."
            )
        if array.shape[:1] != (len(rows),):
            raise ValueError(
                f"batch() gave an array of shape {array.shape}, but this host owns {len(rows)} of the "
                f"{rows.batch_size} rows. Give one entry for each of rows.indices."
            )
        return array

    return map_arrays(checked, workload.batch(rows))


@lru_cache  # NumPy is slow to name a dtype, and this runs for every array of every step.
def _describe_array(dtype: np.dtype, shape: tuple[int, ...]) -> str:
    return f"{dtype}{list(shape)}"


def describe_batch(batch: Any) -> str:
    return str(map_arrays(lambda array: _describe_array(array.dtype, array.shape), batch)).replace("'", "")
