"""The user's own modules, which the hosts can't import unless we bring them."""

import os
import site
import sys
import sysconfig
import threading
from collections.abc import Iterator
from pathlib import Path

from tpu_ray.core.errors import InputError
from tpu_ray.core.text import size
from tpu_ray.core.transfer import File

MAX_BYTES = 64 * 2**20
# Files that nothing has imported yet come along too, in case a call does, but never at much cost.
_MAX_UNIMPORTED_BYTES = 8 * 2**20

_INSTALLED = tuple(
    os.path.join(os.path.realpath(folder), "")
    for folder in (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())
)


def _is_local(path: str) -> bool:
    real = os.path.join(os.path.realpath(path), "")
    return not real.startswith(_INSTALLED) and not {"site-packages", "dist-packages"} & set(Path(real).parts)


def _sources(top: Path) -> list[Path]:
    """None for a package with compiled parts: that has to be installed, and a copy of half of it would hide it."""
    if top.is_file():
        return [top] if top.suffix == ".py" else []
    sources = []
    for folder, folders, files in os.walk(top):
        folders[:] = [name for name in folders if name.isidentifier() and name != "site-packages"]
        if any(name.endswith(".so") for name in files):
            return []
        sources += [path for name in files if name.endswith(".py") and (path := Path(folder, name)).is_file()]
    return sources


def _imported(name: str, even_if_installed: bool) -> Iterator[Path]:
    # Through __dict__, since lazy modules import things when they are asked for an attribute.
    attributes = getattr(sys.modules.get(name), "__dict__", {})
    for location in attributes.get("__path__") or [attributes.get("__file__")]:
        if isinstance(location, str) and Path(location).stem == name and (even_if_installed or _is_local(location)):
            yield Path(location)


def _importable(folder: str) -> Iterator[Path]:
    if os.path.isdir(folder) and os.access(folder, os.R_OK) and _is_local(folder):
        for entry in sorted(Path(folder).iterdir()):
            is_module = entry.suffix == ".py" or os.path.isfile(entry / "__init__.py")
            if is_module and entry.stem.isidentifier() and entry.stem not in sys.stdlib_module_names:
                yield entry


class LocalCode:
    """Remembers what one start of the runtimes has been sent."""

    def __init__(self, bring: tuple[str, ...] = ()) -> None:
        self._bring = bring
        self.lock = threading.Lock()
        self._modules_seen = 0
        self._names_seen = {"tpu_ray", "__main__"}
        self._sent: set[str] = set()
        self._folders_seen: set[str] = set()
        self._bytes_sent = 0

    def unsent(self) -> list[File]:
        """Python files, named by their path below the import root."""
        files: list[File] = []
        if len(sys.modules) == self._modules_seen:
            return files
        for name in [name for name in list(sys.modules) if "." not in name and name not in self._names_seen]:
            for top in _imported(name, name in self._bring):
                if not self._add(top, files, MAX_BYTES):
                    raise InputError(
                        f"Your local modules come to over {size(MAX_BYTES)} with {top}. "
                        "Install that on the hosts and on the driver, or give it in the job's runtime_env."
                    )
            self._names_seen.add(name)
        for folder in [os.path.abspath(entry) for entry in sys.path]:
            if folder not in self._folders_seen:
                self._folders_seen.add(folder)
                taken = self._names_seen | {name.partition("/")[0].removesuffix(".py") for name in self._sent}
                for top in _importable(folder):
                    if top.stem not in taken:
                        self._add(top, files, _MAX_UNIMPORTED_BYTES)
        self._modules_seen = len(sys.modules)
        return files

    def _add(self, top: Path, files: list[File], max_bytes: int) -> bool:
        sources = [File.at(path, top.parent) for path in _sources(top) if os.access(path, os.R_OK)]
        new = [file for file in sources if file.name not in self._sent]
        num_bytes = sum(file.num_bytes for file in new)
        if self._bytes_sent + num_bytes > max_bytes:
            return False
        files += new
        self._sent.update(file.name for file in new)
        self._bytes_sent += num_bytes
        return True
