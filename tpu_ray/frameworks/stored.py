"""Arrays in files, which can be read a part at a time, with no backend: safetensors, and Orbax's checkpoints."""

import difflib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import numpy as np

from tpu_ray.core.errors import InputError
from tpu_ray.core.files import Folder, is_remote, open_file, read_ranges, size_and_stamp
from tpu_ray.frameworks.partitioning import path_parts
from tpu_ray.frameworks.protocol import Box as Box

ORBAX_METADATA = "_METADATA"

_BLOCK_BYTES = 32 * 2**20
_MAX_HEADER_BYTES = 10**8  # The format's own limit.
_DTYPES = {
    **{f"{kind[0].upper()}{bits}": f"{kind}{bits}" for kind in ("int", "uint", "float") for bits in (8, 16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
}


@dataclass(frozen=True)
class StoredArray:
    """One array of a checkpoint, not yet read."""

    shape: tuple[int, ...]
    read: Callable[[Sequence[Box]], list[np.ndarray]]

    def whole(self) -> np.ndarray:
        return self.read([tuple((0, length) for length in self.shape)])[0]


class StoredArrays:
    """All that one checkpoint holds, by name."""

    def __init__(self, location: str, arrays: Mapping[str, StoredArray]) -> None:
        self.location, self.arrays = location, arrays
        self._names = {path_parts(name): name for name in arrays}

    def name_of(self, *names: str) -> str | None:
        """The first of these that it has, however the path is spelt. NNX keeps each array under `value`."""
        paths = (path_parts(name) + ending for name in names for ending in ((), ("value",)))
        exact = next((name for name in names if name in self.arrays), None)
        return exact or next((self._names[path] for path in paths if path in self._names), None)

    def find(self, shape: tuple[int, ...], *names: str) -> StoredArray:
        if (found := self.name_of(*names)) is None:
            alike = difflib.get_close_matches(names[0], self.arrays, n=3, cutoff=0)
            raise InputError(f"{self.location} has no array {names[0]}. The nearest are: {', '.join(alike)}.")
        if (array := self.arrays[found]).shape != shape:
            raise InputError(f"{found} has shape {list(array.shape)} in {self.location}, but {list(shape)} is needed.")
        return array


def as_box(index: Sequence[slice], shape: Sequence[int]) -> Box:
    return tuple(axis.indices(length)[:2] for axis, length in zip(index, shape, strict=True))


def as_index(box: Box) -> tuple[slice, ...]:
    return tuple(slice(*bounds) for bounds in box)


def numpy_dtype(name: str) -> np.dtype[Any]:
    if not hasattr(np, name):
        import ml_dtypes  # noqa: F401  It gives NumPy bfloat16 and float8.
    return np.dtype(name)


def require_castable(name: str, stored_is_float: bool, wanted_is_float: bool) -> None:
    """Quantized weights would otherwise be read as if they were the weights."""
    if stored_is_float != wanted_is_float:
        kinds = ["whole numbers", "floating-point numbers"]
        raise InputError(f"{name} is stored as {kinds[stored_is_float]}, but {kinds[wanted_is_float]} are needed.")


def safetensors_header(location: str) -> tuple[dict[str, Any], int]:
    """Each tensor's entry, and where the data starts. Raises ValueError unless the file is whole."""
    found = size_and_stamp(location)[0]
    with open_file(location) as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if not 0 < header_bytes <= min(found - 8, _MAX_HEADER_BYTES):
            raise ValueError("it has no safetensors header")
        tensors = json.loads(file.read(header_bytes))
    tensors.pop("__metadata__", None)
    if not tensors:
        raise ValueError("it holds no tensor")
    if (expected := 8 + header_bytes + max(own["data_offsets"][1] for own in tensors.values())) != found:
        raise ValueError(f"it has {found} bytes, not {expected}")
    return tensors, 8 + header_bytes


def safetensors_arrays(files: Sequence[str]) -> dict[str, StoredArray]:
    """The library's own reader can't read a part of a file in Cloud Storage."""
    arrays: dict[str, StoredArray] = {}
    for location in files:
        try:
            tensors, start = safetensors_header(location)
        except ValueError as error:
            raise InputError(f"{location} can't be read: {error}. Was it copied whole, and not as a link?") from None
        for name, entry in tensors.items():
            if name in arrays:
                raise InputError(f"{location} and another file beside it both hold {name}. Name the file to load.")
            if entry["dtype"] not in _DTYPES:
                raise InputError(f"{name} in {location} is of type {entry['dtype']}, which can't be loaded.")
            shape, offset = tuple(entry["shape"]), start + entry["data_offsets"][0]
            arrays[name] = StoredArray(shape, partial(_read_rows, location, offset, shape, _DTYPES[entry["dtype"]]))
    return arrays


def _read_rows(location: str, offset: int, shape: tuple[int, ...], kind: str, boxes: Sequence[Box]) -> list[np.ndarray]:
    """Goes once through the rows that any of the boxes needs, a block at a time."""
    dtype = numpy_dtype(kind)
    if not shape:
        return [np.frombuffer(read_ranges(location, [offset], dtype.itemsize)[0], dtype).reshape(()).copy()] * len(
            boxes
        )
    parts = [np.empty([stop - start for start, stop in box], dtype) for box in boxes]
    row_bytes = prod(shape[1:]) * dtype.itemsize
    for low, high in {box[0] for box in boxes if row_bytes}:
        for first in range(low, high, stride := max(1, _BLOCK_BYTES // row_bytes)):
            count = min(stride, high - first)
            [data] = read_ranges(location, [offset + first * row_bytes], count * row_bytes)
            block = np.frombuffer(data, dtype).reshape(count, *shape[1:])
            for box, part in zip(boxes, parts, strict=True):
                if box[0] == (low, high):
                    part[first - low : first - low + count] = block[(slice(None), *as_index(box[1:]))]
    return parts


def orbax_arrays(folder: Folder) -> dict[str, StoredArray]:
    """Through TensorStore, in which Orbax keeps them: Orbax itself would start JAX's backend."""
    import tensorstore

    metadata, opening = json.loads(folder.read(ORBAX_METADATA)), {}
    base = {"driver": "file", "path": f"{folder.location}/"}
    if is_remote(folder.location):
        bucket, _, path = f"{folder.location}/".removeprefix("gs://").partition("/")
        base = {"driver": "gcs", "bucket": bucket, "path": path}
    context = tensorstore.Context()
    for entry in metadata["tree_metadata"].values():
        if entry["value_metadata"].get("skip_deserialize") or entry["value_metadata"]["value_type"] == "string":
            continue
        keys = [str(key["key"]) for key in entry["key_metadata"]]
        store: dict[str, Any] = {**base, "path": f"{base['path']}{'.'.join(keys)}"}
        if metadata.get("use_ocdbt", folder.exists("manifest.ocdbt")):
            store = {"driver": "ocdbt", "base": base, "path": ".".join(keys)}
        spec = {"driver": "zarr3" if metadata.get("use_zarr3") else "zarr", "kvstore": store}
        # A chunk that is missing would otherwise read as zeros.
        spec["fill_missing_data_reads"] = not metadata.get("store_array_data_equal_to_fill_value")  # type: ignore[assignment]
        opening["/".join(keys)] = tensorstore.open(spec, open=True, read=True, context=context)
    stores = {name: future.result() for name, future in opening.items()}
    return {name: StoredArray(tuple(store.shape), partial(_read_chunks, store)) for name, store in stores.items()}


def _read_chunks(store: Any, boxes: Sequence[Box]) -> list[np.ndarray]:
    reads = [store[as_index(box)].read() for box in boxes]
    return [np.asarray(read.result()) for read in reads]
