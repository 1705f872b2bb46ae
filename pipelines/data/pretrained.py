"""A Hugging Face model's files. The driver fetches them once and ships them, so hosts need no network or token."""

import hashlib
import json
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from tpu_ray.core import InputError
from tpu_ray.core.files import Progress
from tpu_ray.core.transfer import File, Run, upload

INSTALL = 'pip install ".[torch]"'

# Pickled weights are left out, since loading them can run code.
_WANTED = ["*.json", "*.safetensors", "*.jinja", "merges.txt", "vocab.txt", "*.model"]
_UNWANTED = ["*/*", "consolidated*"]


@dataclass(frozen=True)
class Pretrained:
    """A Hugging Face model's files on the driver."""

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

    def deliver(self, run: Run, progress: Progress) -> str:
        """Ships the files. Returns the name of the hosts' copy."""
        copy = f"model-{self.stamp}"
        files = [File(Path(self.folder, name), name, num_bytes) for name, num_bytes in self.files.items()]
        upload(f"The model {self.name}", files, copy, run, progress)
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
