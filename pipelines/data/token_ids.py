"""Files that are tokenized already: .npy, or raw little-endian numbers."""

import io
from collections.abc import Iterator
from itertools import chain
from math import prod

import numpy as np

from pipelines.data.decoding import OnRead, read_bytes, unreported
from tpu_ray.core import InputError
from tpu_ray.core.files import shown

# Several times the largest vocabulary in use. Two 16-bit ids that are read as one are nearly always past it.
MAX_VOCAB_SIZE = 2**21


def read_ids(location: str, raw_dtype: str | None, on_read: OnRead = unreported) -> Iterator[np.ndarray]:
    """In blocks. Without `raw_dtype` it is a .npy file, whose rows, if it has any, follow each other."""
    name, chunks = shown(location), read_bytes(location, on_read)
    head, expected = next(chunks, b""), None
    if raw_dtype:
        dtype, doubt = np.dtype(raw_dtype).newbyteorder("<"), f" Is data.token_dtype really {raw_dtype}?"
        _refuse_halves(name, head, dtype)
    else:
        (dtype, expected, head), doubt = _npy_header(name, head), ""
    rest, count = b"", 0
    for chunk in chain([head], chunks):
        rest += chunk
        ids = np.frombuffer(rest, dtype, len(rest) // dtype.itemsize)
        if len(odd := np.flatnonzero((ids < 0) | (ids.astype(np.int64) >= MAX_VOCAB_SIZE))):
            raise InputError(f"{name}: token {count + odd[0] + 1:,} is {ids[odd[0]]}, which is no token id.{doubt}")
        rest, count = rest[ids.nbytes :], count + len(ids)
        if len(ids):
            yield ids.astype(np.int64)
    if rest or expected not in (None, count):
        raise InputError(f"{name} does not end where its tokens do, so it may be truncated.{doubt}")


def _npy_header(name: str, head: bytes) -> tuple[np.dtype[np.generic], int, bytes]:
    file, npy = io.BytesIO(head), np.lib.format
    try:
        read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, by_column, dtype = read(file)
    except ValueError as error:
        raise InputError(f"{name} is a damaged .npy file: {shown(error)}") from None
    if dtype.kind not in "iu":
        raise InputError(f"{name} holds {dtype}, and token ids are whole numbers.")
    if by_column and sum(length > 1 for length in shape) > 1:
        raise InputError(f"{name} is stored by column. Save np.ascontiguousarray of it.")
    return dtype, prod(shape), file.read()


def _refuse_halves(name: str, head: bytes, dtype: np.dtype[np.generic]) -> None:
    if (width := dtype.itemsize) < 8 and len(head) >= 32 * width:
        low, high = np.frombuffer(head, dtype, len(head) // (2 * width) * 2).reshape(-1, 2).T
        if high.max() < 4 < np.median(low):
            wider = "int32 or int64" if width == 2 else "int64"
            raise InputError(f"Every second token of {name} is near 0, so it seems to need data.token_dtype={wider}.")
