"""Checks the batches and the metrics that a workload gives."""

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from tpu_ray.workload import Rows, Workload, optional_method


def map_arrays(function: Callable[[Any], Any], batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return {key: map_arrays(function, value) for key, value in sorted(batch.items())}
    if isinstance(batch, tuple):
        items = [map_arrays(function, item) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else tuple(items)
    return function(batch)


def load_batch(workload: Workload, rows: Rows) -> Any:
    return checked_batch(workload.batch(rows), rows, "batch()")


def first_row(workload: Workload, seed: int, batch_size: int) -> Any:
    """For its shapes."""
    rows = Rows(seed, step=1, split="train", batch_size=batch_size, indices=(0,), shard_count=batch_size)
    if make_iterator := optional_method(workload, "batch_iterator"):
        return checked_batch(next(as_iterator(make_iterator(rows))), rows, "batch_iterator")
    return load_batch(workload, rows)


def as_iterator(made: Any) -> Any:
    """Grain's data sets are iterable, and it is their iterators that have a state."""
    return made if hasattr(made, "__next__") else iter(made)


def checked_batch(batch: Any, rows: Rows, source: str) -> Any:
    def checked(value: Any) -> np.ndarray:
        array = np.asarray(value)
        if array.dtype.kind in "OUS":
            raise TypeError(
                f"A batch holds arrays of numbers, alone or in dicts and tuples, not {type(value).__name__}."
            )
        if array.shape[:1] != (len(rows),):
            raise ValueError(
                f"{source} gave an array of shape {array.shape}, but this host owns {len(rows)} of the "
                f"{rows.batch_size} rows. Give one entry for each of rows.indices."
            )
        return array

    return map_arrays(checked, batch)


@lru_cache  # NumPy is slow to name a dtype, and this runs for every array of every step.
def _describe_array(dtype: np.dtype, shape: tuple[int, ...]) -> str:
    return f"{dtype}{list(shape)}"


def describe_batch(batch: Any) -> str:
    return str(map_arrays(lambda array: _describe_array(array.dtype, array.shape), batch)).replace("'", "")


def flat_metrics(metrics: Any, prefix: str = "") -> dict[str, Any]:
    """{"moe": {"load": x}} becomes {"moe/load": x}, and a list's items are named by their place."""
    if not prefix and not isinstance(metrics, Mapping):
        raise TypeError(f"A workload's metrics are a dict of numbers, not a {type(metrics).__name__}.")
    named = metrics._asdict() if hasattr(metrics, "_asdict") else metrics
    flat: dict[str, Any] = {}
    for key, value in named.items() if isinstance(named, Mapping) else enumerate(named):
        is_nested = isinstance(value, Mapping | list | tuple)
        found = flat_metrics(value, f"{prefix}{key}/") if is_nested else {f"{prefix}{key}": value}
        if twice := flat.keys() & found.keys():
            raise TypeError(f"Two metrics are both called {min(twice)!r}.")
        flat |= found
    return flat
