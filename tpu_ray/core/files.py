"""Local paths and gs:// URLs behind one set of functions, and the one way to write a file or a folder whole."""

import errno
import hashlib
import importlib.util
import logging
import os
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from http import HTTPStatus
from pathlib import Path
from typing import IO, Any, cast

from tpu_ray.core.errors import InputError
from tpu_ray.core.redaction import redact
from tpu_ray.core.settings import setting
from tpu_ray.core.text import plain

Progress = Callable[[int, int | None], None]
"""Takes the bytes done, and their total."""

GS = "gs://"
# Enough for the largest single request, a 50 MiB part of an upload, at 0.5 MiB/s.
REQUEST_TIMEOUT_S = 120
# gcsfs first asks over gRPC what kind a bucket is. Where that is blocked, it would try for a minute each time.
GRPC_RETRY_S = 15
NO_GRPC = re.compile("503 failed to connect to all addresses|gRPC API can't be reached")

_SCHEME = re.compile(r"([a-z][a-z0-9+]+)://(.*)", re.I | re.S)
_DOWNLOAD_BYTES = 8 * 2**20
_HASH_BYTES = 2**20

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


def default_cache_dir() -> str:
    base = os.environ.get("XDG_CACHE_HOME", "")
    return os.path.join(base if os.path.isabs(base) else os.path.expanduser("~/.cache"), "tpu-ray")


def require_gcs_extra(location: str) -> None:
    if is_remote(location) and importlib.util.find_spec("gcsfs") is None:
        raise InputError(f'{location} needs the gcs extra, on the driver and on every host: pip install ".[gcs]"')


def cloud_options() -> dict[str, Any]:
    """For gcsfs, also where another library opens it."""
    options = {
        "use_listings_cache": False,  # Other hosts write there too.
        "finalize_on_close": True,  # Until then, a zonal bucket may list a file with too small a size.
        "requests_timeout": REQUEST_TIMEOUT_S,
        "retry_timeout": GRPC_RETRY_S,
    }
    # Looking for credentials would call Google, which a Cloud Storage emulator neither needs nor should be sent.
    return options | ({"token": "anon"} if os.environ.get("STORAGE_EMULATOR_HOST", "") not in ("", "default") else {})


def cloud() -> Any:
    """The Cloud Storage file system."""
    import fsspec  # Not at the top: most processes that import this module never need it.

    logging.getLogger("gcsfs").addFilter(_is_not_raised_too)
    try:
        return fsspec.filesystem("gs", **cloud_options())
    except ImportError as error:
        raise InputError('Reading gs:// needs the gcs extra: pip install ".[gcs]"') from error


def _is_not_raised_too(record: logging.LogRecord) -> bool:
    """gcsfs logs some errors that it also raises, and that we report in one line."""
    return not record.exc_info and not record.getMessage().startswith("Looking up the layout")


def grpc_fix() -> str:
    return (
        "Check the network, and that no firewall or proxy blocks gRPC to storage.googleapis.com:443. A bucket that is "
        "not zonal also works without gRPC: set GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT=false and "
        f"TENSORSTORE_GCS_BACKEND=gcs, for the driver and in {setting('env=')}."
    )


def describe_error(error: Exception) -> str:
    if getattr(error, "code", None) == HTTPStatus.UNAUTHORIZED:
        return "no valid Google credentials; run `gcloud auth application-default login`"
    if NO_GRPC.search(str(error)) and not isinstance(error, OSError):
        last = str(error).rpartition("last error: ")[2]
        return f"Cloud Storage's gRPC API can't be reached ({last}). {grpc_fix()}"
    return f"{type(error).__name__}: {error}"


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
        raise OSError(describe_error(error)) from error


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


def partial_of(target: Path) -> Path:
    return target.with_name(f"{target.name}.partial")


def remove(path: Path) -> None:
    """A local file or folder, which need not exist."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def publish(draft: Path, target: Path, *, exclusive: bool = False) -> None:
    """Puts a finished file or folder in its place. With `exclusive`, all writers but the first get FileExistsError."""
    if exclusive:
        try:
            target.hardlink_to(draft)
            return
        except OSError as error:
            if error.errno not in _NO_HARD_LINKS:
                raise
        target.touch(exist_ok=False)  # A bucket mounted with FUSE, for one, has no hard links.
    elif draft.is_dir():
        remove(target)
    draft.replace(target)


@contextmanager
def replacing(target: Path, *, concurrent: bool = False, exclusive: bool = False) -> Iterator[Path]:
    """Gives a path at which to write a file or a folder. If the block succeeds, that becomes the target.

    The path is the same each time, so that what a killed writer left goes, unless there may be `concurrent` writers.
    """
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp") if concurrent else partial_of(target)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
    except FileExistsError as error:  # That would read as the target being taken.
        raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), error.filename) from None
    remove(draft)
    try:
        yield draft
        publish(draft, target, exclusive=exclusive)
    finally:
        remove(draft)


def _is_zonal(location: str) -> bool:
    from fsspec.asyn import sync

    # gcsfs has no public way to ask, and no way at all when it does without gRPC.
    ask = getattr(cloud(), "_is_zonal_bucket", None)
    return bool(ask and sync(cloud().loop, ask, location.removeprefix(GS).partition("/")[0]))


def require_reachable(location: str) -> None:
    """Where gRPC is blocked, gcsfs can still look at an object. Each later step would wait and fail on its own."""
    _is_zonal(location)


@contextmanager
def _replacing_object(location: str) -> Iterator[str]:
    """Gives the name to upload to. A zonal bucket shows an object from its first byte, so there it is a draft."""
    if not _is_zonal(location):
        yield location
        return
    draft = f"{location.rpartition('/')[0]}/.{uuid.uuid4().hex}.tmp"
    try:
        yield draft
        cloud().mv_file(draft, location)
    except BaseException:
        with suppress(Exception):
            cloud().rm_file(draft)
        raise


def write_file(location: str | Path, data: bytes | str, *, exclusive: bool = False, durable: bool = False) -> None:
    """A reader sees the old content or the new, never a part. A `durable` file outlasts a power cut."""
    content = data.encode(errors="replace") if isinstance(data, str) else data
    if is_remote(location := str(location)):
        # A move takes no condition, so a zonal bucket may show a part of an exclusive file.
        with nullcontext(location) if exclusive else _replacing_object(location) as name:
            cloud().pipe_file(name, content, mode="create" if exclusive else "overwrite")
        return
    with replacing(Path(location), concurrent=True, exclusive=exclusive) as draft:
        draft.write_bytes(content)
        if durable:
            _sync(draft)
    if durable:
        _sync(Path(location).parent)


class Folder:
    """A local or gs:// folder whose changes outlast a power cut. Names are relative to it."""

    def __init__(self, location: str) -> None:
        require_gcs_extra(location)
        self._local = not is_remote(location)
        self.location = os.path.abspath(os.path.expanduser(location)) if self._local else location.rstrip("/")

    @cached_property
    def _fs(self) -> Any:
        import fsspec

        return fsspec.filesystem("file") if self._local else cloud()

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
        root = self.path(folder).removeprefix(GS) + "/"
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
        write_file(self.path(name), data, exclusive=exclusive, durable=True)
        if self._local:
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


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some network file systems can't sync a folder.
            raise
    finally:
        os.close(descriptor)


def copy_file(source: Path, location: str) -> None:
    """A part at a time. It appears whole or not at all."""
    if is_remote(location):
        with _replacing_object(location) as name:
            # A zonal bucket has no MD5. It checks each part's CRC instead.
            cloud().put_file(str(source), name, consistency=None if _is_zonal(location) else "md5")
    else:
        with replacing(Path(location)) as draft:
            shutil.copyfile(source, draft)


@contextmanager
def writing(location: str) -> Iterator[IO[bytes]]:
    """A stream to a file that appears whole or not at all."""
    if not is_remote(location):
        with replacing(Path(location)) as draft, draft.open("wb") as file:
            yield file
        return
    with as_os_error(location), _replacing_object(location) as name:
        is_draft = name != location
        with cloud().open(name, "wb", block_size=_DOWNLOAD_BYTES, autocommit=is_draft) as upload:
            yield upload
        if not is_draft:
            upload.commit()


def link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # a mounted bucket has no hard links
        shutil.copyfile(source, target)


def tree_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
