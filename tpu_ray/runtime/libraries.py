"""Shared libraries that extensions ask for by name, and that the loader may not find."""

import ctypes
import sys
import sysconfig
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def load_libpython() -> None:
    """torch_xla links to it, and the Pythons of uv and conda keep it off the loader's path."""
    name = f"libpython{sysconfig.get_config_var('LDVERSION')}.so.1.0"
    load_library(name, [sysconfig.get_config_var("LIBDIR") or "/", Path(sys.base_prefix, "lib")])


def load_library(name: str, folders: Iterable[str | Path]) -> None:
    """Once loaded, it answers to its name. If it is nowhere, the import that needs it gives the better error."""
    for path in (name, *(str(Path(folder, name)) for folder in folders)):
        with suppress(OSError):
            ctypes.CDLL(path)
            return
