"""A local or gs:// folder whose files appear whole or not at all, and outlast a power cut."""

import errno
import importlib.util
import os
import re
import uuid
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import fsspec

from tpu_ray.errors import InputError

# gcsfs and Orbax read these characters as patterns or as parts of a URL.
_BUCKET_PATH = re.compile(r"gs://[a-z0-9][a-z0-9._-]*(/[^/*?\[\]#]+)*")
_NO_HARD_LINKS = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP)


class Folder:
    """Names are relative to the folder. Nothing is cached, since other hosts write here too."""

    def __init__(self, location: str) -> None:
        self._local = "://" not in location
        if not location.strip():
            raise InputError("checkpoint.dir is empty. Give a folder or gs://bucket/folder.")
        self.location = os.path.abspath(os.path.expanduser(location)) if self._local else location.rstrip("/")
        if self._local:
            return
        if not _BUCKET_PATH.fullmatch(self.location):
            raise InputError(
                f"checkpoint.dir is {location!r}. Give a local folder, or gs://bucket/folder without any of * ? [ ] #."
            )
        if importlib.util.find_spec("gcsfs") is None:
            raise InputError(f'{location} needs the gcs extra: pip install ".[gcs]"')

    @cached_property
    def _fs(self) -> Any:
        return fsspec.filesystem("file" if self._local else "gs", use_listings_cache=False)

    def path(self, name: str) -> str:
        return f"{self.location}/{name}" if name else self.location

    def names(self, folder: str = "") -> list[str]:
        """What lies directly in a folder, which need not exist."""
        try:
            return [path.rstrip("/").rpartition("/")[2] for path in self._fs.ls(self.path(folder), detail=False)]
        except FileNotFoundError:
            return []

    def sizes(self, folder: str) -> dict[str, int]:
        """Of every file below a folder."""
        root = self.path(folder).removeprefix("gs://") + "/"
        found = self._fs.find(self.path(folder), detail=True)
        return {path.removeprefix(root): int(info["size"]) for path, info in found.items() if not path.endswith("/")}

    def exists(self, name: str) -> bool:
        """A failed look-up raises: a file taken for absent would get its checkpoint deleted."""
        try:
            self._fs.info(self.path(name))
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def read(self, name: str) -> bytes:
        return bytes(self._fs.cat_file(self.path(name)))

    def write(self, name: str, data: bytes, *, exclusive: bool = False) -> None:
        """With `exclusive`, all writers of a name but the first get FileExistsError."""
        if not self._local:
            self._fs.pipe_file(self.path(name), data, mode="create" if exclusive else "overwrite")
            return
        target = Path(self.path(name))
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
        except FileExistsError as error:
            raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), error.filename) from None
        draft = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
        try:
            draft.write_bytes(data)
            _sync(draft)
            if exclusive:
                _publish_first(draft, target)
            else:
                draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
        _sync(target.parent)
        _sync(Path(self.location))

    def sync(self, folder: str) -> None:
        """Flushes what others wrote below a folder to the disk."""
        if self._local:
            root = Path(self.path(folder))
            for path in (*root.rglob("*"), root, root.parent):
                _sync(path)

    def remove(self, name: str) -> None:
        """A file or a whole folder, which need not exist."""
        with suppress(FileNotFoundError):
            self._fs.rm(self.path(name), recursive=True)
            if self._local:
                _sync(Path(self.path(name)).parent)


def _publish_first(draft: Path, target: Path) -> None:
    try:
        target.hardlink_to(draft)
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        # A bucket mounted with FUSE, for one.
        target.touch(exist_ok=False)
        draft.replace(target)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems can't sync a folder.
            raise
    finally:
        os.close(descriptor)
