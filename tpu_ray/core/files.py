"""Local paths and gs:// URLs. Hosts import this too, so fsspec is loaded only for a URL."""

import errno
import hashlib
import importlib.util
import logging
import os
import re
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import IO, Any, cast

import fsspec

from tpu_ray.core.errors import InputError
from tpu_ray.core.redaction import redact
from tpu_ray.core.text import plain

Progress = Callable[[int, int | None], None]
"""Takes the bytes done, and their total."""

GS = "gs://"
# Enough for the largest single request, a 50 MiB part of an upload, at 0.5 MiB/s.
REQUEST_TIMEOUT_S = 120

_SCHEME = re.compile(r"([a-z][a-z0-9+]+)://(.*)", re.I | re.S)
_DOWNLOAD_BYTES = 8 * 2**20
_HASH_BYTES = 2**20

# gcsfs and Orbax read these characters as patterns or as parts of a URL.
_BUCKET_PATH = re.compile(r"gs://[a-z0-9][a-z0-9._-]*(/[^/*?\[\]#]+)*")
_NO_HARD_LINKS = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP)


def is_remote(location: str) -> bool:
    return location.startswith(GS)


def locate(typed: str | os.PathLike[str], setting: str) -> str:
    """What a user typed for `setting`, as an absolute path or a gs:// URL."""
    location = os.fspath(typed)
    if not location.strip():
        raise InputError(f"{setting} is empty. Give a path, or null for the default.")
    if match := _SCHEME.fullmatch(location):
        scheme, location = match[1].lower(), match[2]
        if scheme in ("gs", "gcs"):
            if not re.fullmatch(r"[\w.-]+", location.partition("/")[0]):
                raise InputError(f"{setting} must name one bucket, as in gs://BUCKET/FOLDER: {shown(typed)}")
            return GS + location.rstrip("/")
        if scheme != "file":
            raise InputError(f"{setting} takes a local path or a gs:// URL, not {shown(typed)}. Copy the data there.")
    return os.path.abspath(os.path.expanduser(location))


def shown(value: object) -> str:
    """A file name, or an error about one, made safe to print on one line."""
    return redact(plain(str(value).replace("\n", " "))).encode(errors="backslashreplace").decode()


def cloud() -> Any:
    """The Cloud Storage file system."""
    import fsspec

    logging.getLogger("gcsfs").addFilter(_has_no_traceback)
    # Looking for credentials would call Google, which a Cloud Storage emulator neither needs nor should be sent.
    anonymous = {"token": "anon"} if os.environ.get("STORAGE_EMULATOR_HOST", "") not in ("", "default") else {}
    try:
        return fsspec.filesystem("gs", use_listings_cache=False, requests_timeout=REQUEST_TIMEOUT_S, **anonymous)
    except ImportError as error:
        raise InputError('Reading gs:// needs the gcs extra: pip install ".[gcs]"') from error


def _has_no_traceback(record: logging.LogRecord) -> bool:
    """gcsfs logs a traceback for an error that it also raises, and that we report in one line."""
    return not record.exc_info


@contextmanager
def as_os_error(location: str) -> Iterator[None]:
    """gcsfs raises the errors of several libraries, with no common base. Callers need to catch only OSError."""
    try:
        yield
    except (OSError, InputError):
        raise
    except Exception as error:
        if not is_remote(location):
            raise
        if getattr(error, "code", None) == HTTPStatus.UNAUTHORIZED:
            raise OSError("no valid Google credentials; run `gcloud auth application-default login`") from error
        raise OSError(f"{type(error).__name__}: {error}") from error


def reason(error: OSError) -> str:
    if isinstance(error, FileNotFoundError):
        return "it does not exist"
    return shown(error.strerror or error).rstrip(".")


def open_file(location: str) -> IO[bytes]:
    if is_remote(location):
        return cast(IO[bytes], cloud().open(location, "rb", block_size=_DOWNLOAD_BYTES, cache_type="readahead"))
    return open(location, "rb")


def sha256(location: str) -> str:
    digest = hashlib.sha256()
    with open_file(location) as file:
        while chunk := file.read(_HASH_BYTES):
            digest.update(chunk)
    return digest.hexdigest()


def size_and_stamp(location: str) -> tuple[int, str]:
    """The size in bytes, and a value that changes whenever the content does."""
    if is_remote(location):
        info = cloud().info(location)
        return info["size"], object_stamp(info)
    status = os.stat(location)
    # The change time too: `cp -p` and rsync put the old modification time back.
    return status.st_size, f"{status.st_mtime_ns}:{status.st_ctime_ns}"


def object_stamp(info: dict[str, Any]) -> str:
    return ":".join(str(info.get(name)) for name in ("generation", "crc32c", "md5Hash"))


def read_ranges(location: str, starts: Sequence[int], length: int) -> list[bytes]:
    """`length` bytes from each start, and nothing else. Requests to Cloud Storage run concurrently."""
    if not is_remote(location):
        with open(location, "rb", buffering=0) as file:
            return [os.pread(file.fileno(), length, start) for start in starts]
    ends = [start + length for start in starts]
    with as_os_error(location):
        pieces: list[bytes] = cloud().cat_ranges([location] * len(starts), list(starts), ends)
        for piece in pieces:
            if isinstance(piece, BaseException):
                raise piece
    return pieces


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
