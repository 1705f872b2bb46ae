"""Large arguments wait in Ray's object store, and an actor relays them from there without a copy."""

import ctypes
import mmap
from typing import Any

import numpy as np
import ray

_libc = ctypes.CDLL(None)


def store(data: bytes) -> Any:
    """As an array, which Ray maps into a reader where it would copy bytes."""
    ref = ray.put(np.frombuffer(data, np.uint8))
    unmap(ray.get(ref))
    return ref


def unmap(stored: np.ndarray) -> None:
    """Each page of the store that a process has touched counts as its memory, until this.

    Only for what `store` has put: shared pages keep their content, where a process's own would lose it.
    """
    skipped = -stored.ctypes.data % mmap.PAGESIZE
    length = max(0, stored.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
    _libc.madvise(ctypes.c_void_p(stored.ctypes.data + skipped), ctypes.c_size_t(length), mmap.MADV_DONTNEED)
