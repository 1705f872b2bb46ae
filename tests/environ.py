"""Lets tests set variables while native threads, such as gRPC's, read them."""

import ctypes
import os
from itertools import takewhile

_libc = ctypes.PyDLL(None)
_environ = ctypes.POINTER(ctypes.c_void_p).in_dll(_libc, "environ")
_putenv = os.putenv
_libc.getenv.restype = _libc.malloc.restype = _libc.strdup.restype = ctypes.c_void_p


def putenv(name, value):
    """To add a variable, glibc frees the list that a `getenv` may be walking. This adds it to a copy that stays."""
    name = os.fsencode(name)
    if name and b"=" not in name and not _libc.getenv(name):
        entries = [*takewhile(bool, _environ), _libc.strdup(name + b"="), None]
        address = _libc.malloc(ctypes.sizeof(ctypes.c_void_p) * len(entries))
        (ctypes.c_void_p * len(entries)).from_address(address)[:] = entries
        ctypes.c_void_p.in_dll(_libc, "environ").value = address
    _putenv(name, value)
