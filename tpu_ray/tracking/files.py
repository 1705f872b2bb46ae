"""The run folder's format version, and files that a full disk can't damage."""

import os
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tpu_ray.core.errors import newer_format

FORMAT_VERSION = 1
SLOWEST_UPLOAD_BYTES_PER_S = 2**18

_MAX_UNWRITTEN_BYTES = 4 * 2**20


def check_version(stored: Mapping[str, Any], path: Path) -> None:
    version = stored.get("version", FORMAT_VERSION)
    if not isinstance(version, int) or version > FORMAT_VERSION:
        raise newer_format(path, version, FORMAT_VERSION)


class ReservedFile:
    """Room on the disk, set aside for one file that must be written even if the disk has filled up by then."""

    def __init__(self, path: Path, num_bytes: int) -> None:
        self._path = path
        with suppress(OSError), path.open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, num_bytes)

    def write_as(self, target: Path, text: str) -> None:
        """In place, since another process may take any room that is freed."""
        with self._path.open("r+", encoding="utf-8") as file:
            file.write(text)
            file.truncate()
        self._path.replace(target)

    def release(self) -> None:
        self._path.unlink(missing_ok=True)


class LineFile:
    """Appends lines. What a full disk refuses is held, up to a limit, and written with the next line."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = threading.RLock()  # a signal handler may write while its thread is writing
        self._unwritten = b"\n" if _ends_inside_a_line(path) else b""

    def append(self, line: str) -> None:
        self._write(line.encode(errors="replace") + b"\n")

    def flush(self) -> None:
        self._write(b"")

    def _write(self, new: bytes) -> None:
        with self._lock:
            data, self._unwritten = self._unwritten, b""
            if len(data) < _MAX_UNWRITTEN_BYTES:
                data += new
            try:
                descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
                try:
                    while data:
                        data = data[os.write(descriptor, data) :]
                finally:
                    os.close(descriptor)
            except OSError:
                self._unwritten = data + self._unwritten
                raise


def _ends_inside_a_line(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read(1) != b"\n"
    except OSError:  # missing or empty
        return False
