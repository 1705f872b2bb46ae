"""A Hugging Face model's files. The driver fetches them once and ships them, so hosts need no network or token."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from pipelines.data.storage import Progress
from tpu_ray.errors import InputError
from tpu_ray.text import name_hosts, size

INSTALL = 'pip install ".[torch]"'

_CHUNK_BYTES = 32 * 2**20
# Pickled weights are left out, since loading them can run code.
_WANTED = ["*.json", "*.safetensors", "*.jinja", "merges.txt", "vocab.txt", "*.model"]
_UNWANTED = ["*/*", "consolidated*"]


@dataclass(frozen=True)
class Pretrained:
    name: str
    folder: str
    """On the driver."""
    files: dict[str, int]
    """Their sizes, by name."""
    stamp: str
    """Changes when a file does."""

    @classmethod
    def find(cls, name: object) -> "Pretrained":
        """By folder, or else by its name on the hub. Imports no framework."""
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"The model must be a name on the Hugging Face hub or a folder, but is {name!r}.")
        folder = Path(name).expanduser()
        if not folder.is_dir():
            if name.startswith(("/", ".", "~")) or folder.exists():
                raise InputError(f"The model is {name!r}, but there is no such folder.")
            folder = _download(name)
        stats = {path.name: path.stat() for path in sorted(folder.iterdir()) if path.is_file() and _wanted(path.name)}
        for pattern in ("config.json", "*.safetensors"):
            if not any(fnmatch(file, pattern) for file in stats):
                raise InputError(f"The model {name} has no {pattern}. Give one that save_pretrained has written.")
        stamps = [str(folder.resolve()), *((file, stat.st_size, stat.st_mtime_ns) for file, stat in stats.items())]
        stamp = hashlib.sha256(json.dumps(stamps).encode()).hexdigest()[:16]
        return cls(name, str(folder.resolve()), {file: stat.st_size for file, stat in stats.items()}, stamp)

    def settings(self, file: str) -> dict[str, Any]:
        """One of its JSON files; empty if it has none of that name."""
        try:
            return dict(json.loads(Path(self.folder, file).read_bytes())) if file in self.files else {}
        except (OSError, TypeError, ValueError) as error:
            raise InputError(f"The {file} of {self.name} can't be read: {error}") from None

    def deliver(self, run: Callable[..., list[Any]], progress: Progress) -> str:
        """Copies the files to each host's temporary folder. Returns the copy's name there. `run` is `Gang.run`."""
        copy, total, done = f"model-{self.stamp}", sum(self.files.values()), 0
        if all(run(_has_copy, copy)):
            return copy
        if full := [rank for rank, free in enumerate(run(_start_copy, copy)) if free < total]:
            raise InputError(f"{self.name} takes {size(total)}, more than TMPDIR has free on {name_hosts(full)}.")
        for name in self.files:
            with open(Path(self.folder, name), "rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    run(_append, copy, name, chunk)
                    done += len(chunk)
                    progress(done, total)
        run(_finish_copy, copy)
        return copy


def _wanted(file: str) -> bool:
    return any(fnmatch(file, own) for own in _WANTED) and not any(fnmatch(file, own) for own in _UNWANTED)


def _download(name: str) -> Path:
    try:
        from huggingface_hub import snapshot_download
    except ImportError:
        raise InputError(f"Fetching {name} needs huggingface_hub on the driver: {INSTALL}") from None
    try:
        return Path(snapshot_download(name, allow_patterns=_WANTED, ignore_patterns=_UNWANTED))
    except Exception as error:  # Those of the hub and of its HTTP client share no base class.
        reason = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
        raise InputError(
            f"The model {name!r} is no folder, and can't be fetched from the Hugging Face hub ({reason}). "
            "Check its name, and set HF_TOKEN if it is private or gated."
        ) from None


# The rest runs on the hosts.


def folder_on_this_host(copy: str) -> str:
    """An absolute path stays as it is."""
    return os.path.join(tempfile.gettempdir(), copy)


def _partial(copy: str) -> Path:
    return Path(folder_on_this_host(f"{copy}.partial"))


def _has_copy(copy: str) -> bool:
    return os.path.isdir(folder_on_this_host(copy))


def _start_copy(copy: str) -> int:
    for old in (folder_on_this_host(copy), _partial(copy)):
        shutil.rmtree(old, ignore_errors=True)
    _partial(copy).mkdir()
    return shutil.disk_usage(_partial(copy)).free


def _append(copy: str, name: str, chunk: bytes) -> None:
    with open(_partial(copy) / name, "ab") as file:
        file.write(chunk)


def _finish_copy(copy: str) -> None:
    _partial(copy).rename(folder_on_this_host(copy))
