"""Local paths and gs:// URLs. Hosts import this too, so fsspec is loaded only for a URL."""

import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from typing import IO, Any, cast

from tpu_ray.errors import InputError
from tpu_ray.redaction import redact
from tpu_ray.text import plain

Progress = Callable[[int, int | None], None]
"""Takes the bytes done, and their total."""

GS = "gs://"
# Enough for the largest single request, a 50 MiB part of an upload, at 0.5 MiB/s.
REQUEST_TIMEOUT_S = 120

_SCHEME = re.compile(r"([a-z][a-z0-9+]+)://(.*)", re.I | re.S)
_DOWNLOAD_BYTES = 8 * 2**20
_HASH_BYTES = 2**20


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
