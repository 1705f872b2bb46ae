"""Compiled programs on the driver's disk, so that a later run of the same job compiles nothing."""

import hashlib
import logging
import os
from contextlib import suppress
from pathlib import Path

MOST_BYTES = 2 * 2**30
_DIGEST_BYTES = hashlib.sha256().digest_size


class ProgramCache:
    """It only saves time: an entry that is damaged, or can't be read or written, is a miss."""

    def __init__(self, folder: str, most_bytes: int = MOST_BYTES) -> None:
        self._folder = Path(folder)
        self._most_bytes = most_bytes

    def get(self, key: str) -> bytes | None:
        with suppress(OSError):
            stored = (self._folder / key).read_bytes()
            digest, entry = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
            if hashlib.sha256(entry).digest() == digest:
                with suppress(OSError):
                    os.utime(self._folder / key)
                return entry
        return None

    def put(self, key: str, entry: bytes) -> None:
        if len(entry) > self._most_bytes:
            return
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._make_room(len(entry))
            # A reader that comes too early finds the digest wrong.
            with (self._folder / key).open("wb") as file:
                file.writelines([hashlib.sha256(entry).digest(), entry])
        except OSError as error:
            with suppress(OSError):
                (self._folder / key).unlink()
            logging.getLogger("tpu_ray").info("The compiled step was not cached: %s", error)

    def _make_room(self, num_bytes: int) -> None:
        """Those that were used longest ago go first."""
        for entry in sorted(os.scandir(self._folder), key=lambda entry: entry.stat().st_mtime_ns, reverse=True):
            num_bytes += entry.stat().st_size
            if num_bytes > self._most_bytes:
                os.unlink(entry)
