"""Acts on a module when the user's code imports it, and loads the shared libraries that an import may not find."""

import ctypes
import sys
import sysconfig
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any


class _Hook:
    """An import finder that acts once on one module."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._action = action
        self._searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_act(module: ModuleType) -> None:
                execute(module)
                sys.meta_path.remove(self)
                self._action(module)

            spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Hook(name, action))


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
