"""A Hugging Face model's files. The driver fetches them once and ships them, so hosts need no network or token."""

import hashlib
import json
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from tpu_ray.core import InputError
from tpu_ray.core.files import Folder, Progress, as_os_error, is_remote, locate, reason, size_and_stamp
from tpu_ray.core.transfer import File, NoRoom, Run, first_problem, upload

CONFIG = "config.json"

# Pickled weights are left out, since loading them can run code.
_WANTED = ["*.json", "*.safetensors", "*.jinja", "merges.txt", "vocab.txt", "*.model"]
_UNWANTED = ["*/*", "consolidated*"]


@dataclass(frozen=True)
class Pretrained:
    """A Hugging Face model's files, where this machine reaches them."""

    name: str
    folder: str
    """A path, or a gs:// URL."""
    files: dict[str, int]
    """Their sizes, by name."""
    stamp: str
    """Changes when a file does."""
    is_from_hub: bool = False

    @classmethod
    def find(cls, name: object, *, config_only: bool = False) -> "Pretrained":
        """By folder, or else by its name on the hub. Imports no framework."""
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"The model must be a name on the Hugging Face hub or a folder, but is {name!r}.")
        is_from_hub = False
        if "://" in name:
            location = locate(name, "The model")
        elif (path := Path(name).expanduser()).is_dir():
            location = str(path.resolve())
        elif name.startswith(("/", ".", "~")) or path.exists():
            raise InputError(f"The model is {name!r}, but there is no such folder.")
        else:
            location, is_from_hub = str(_download(name, [CONFIG] if config_only else _WANTED).resolve()), True
        try:
            with as_os_error(location):
                folder = Folder(location)
                found = {file: size_and_stamp(folder.path(file)) for file in sorted(folder.names()) if _wanted(file)}
        except OSError as error:
            raise InputError(f"The model {name} can't be read: {reason(error)}.") from None
        for pattern in (CONFIG,) if config_only else (CONFIG, "*.safetensors"):
            if not any(fnmatch(file, pattern) for file in found):
                raise InputError(f"The model {name} has no {pattern}. Give one that save_pretrained has written.")
        stamp = hashlib.sha256(json.dumps([location, found]).encode()).hexdigest()[:16]
        return cls(name, location, {file: num_bytes for file, (num_bytes, _) in found.items()}, stamp, is_from_hub)

    @property
    def context(self) -> int | None:
        """The most tokens that it takes at once, if its config says."""
        config = self.settings(CONFIG)
        most = config.get("max_position_embeddings") or config.get("n_positions")
        return most if isinstance(most, int) else None

    def read(self, file: str) -> bytes:
        with as_os_error(self.folder):
            return Folder(self.folder).read(file)

    def settings(self, file: str) -> dict[str, Any]:
        """One of its JSON files; empty if it has none of that name."""
        try:
            return dict(json.loads(self.read(file))) if file in self.files else {}
        except (OSError, TypeError, ValueError) as error:
            raise InputError(f"The {file} of {self.name} can't be read: {error}") from None

    def deliver(self, run: Run, progress: Progress | None = None, *, ship: bool = True) -> str:
        """Gives what `folder_on_this_host` takes. Unless `ship`, hosts that all see the same files read them there."""
        if is_remote(self.folder) or not ship:
            if not (problem := first_problem(run(_why_unreadable, self))):
                return self.folder
            if is_remote(self.folder):
                raise InputError(f"The model {self.name} can't be read on {problem} Give the hosts access.")
        copy = f"model-{self.stamp}"
        files = [File(Path(self.folder, name), name, num_bytes) for name, num_bytes in self.files.items()]
        try:
            upload(f"The model {self.name}", files, copy, run, progress)
        except NoRoom as error:
            raise InputError(f"{error} Put the model on gs://, or in a folder that every host mounts.") from None
        return copy


def _why_unreadable(model: Pretrained) -> str | None:
    """Runs on the hosts."""
    try:
        return None if Pretrained.find(model.folder).stamp == model.stamp else "it has other files there."
    except InputError as error:
        return str(error)


def _wanted(file: str) -> bool:
    return any(fnmatch(file, own) for own in _WANTED) and not any(fnmatch(file, own) for own in [*_UNWANTED, ".*"])


def _download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download  # Not at the top, since most runs never need it.

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=_UNWANTED))
    except Exception as error:  # Those of the hub and of its HTTP client share no base class.
        cause = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0][:300]}"
        raise InputError(
            f"The model {name!r} is no folder, and can't be fetched from the Hugging Face hub ({cause}). "
            "Check its name, and set HF_TOKEN if it is private or gated."
        ) from None
