"""Keeps token files in a local folder or under a gs:// URL.

DIGEST.tokens is named by its content, and KEY.json says which token file a set of sources gave. Each appears
whole or not at all, the record last, so concurrent runs need no lock: at worst both do the same work.
"""

import json
import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from pipelines.data.sources import CACHE_SUBFOLDER
from pipelines.data.token_file import TokenFile
from tpu_ray.core import InputError, files

# Raise this when the record changes, or when the same sources would give other tokens.
FORMAT_VERSION = 1
# Up to this size a local token file is hashed on every use; past it, only when it has been touched.
ALWAYS_HASHED_BYTES = 256 * 2**20
ABANDONED_AFTER_S = 24 * 3600


@dataclass(frozen=True)
class Cache:
    """One folder of token files and their records."""

    root: str

    def location_of(self, tokens: TokenFile) -> str:
        return self._location(f"{tokens.digest}.tokens")

    def find(self, key: str) -> TokenFile | None:
        """The entry, unless it is missing, outdated or damaged."""
        try:
            with files.as_os_error(self.root):
                return self._verified_entry(key)
        except OSError:
            return None

    def check_writable(self) -> None:
        """For a gs:// cache, which would otherwise refuse only after all the work is done."""
        probe = self._location(f"{uuid.uuid4().hex}.probe")
        with files.as_os_error(self.root):
            files.write_file(probe, b"")
        # The right to write doesn't include the right to delete.
        with suppress(OSError), files.as_os_error(self.root):
            files.cloud().rm_file(probe)

    @contextmanager
    def scratch_file(self) -> Iterator[Path]:
        """A new name in this local cache, from which a finished file can be moved into place."""
        folder = Path(self.root, CACHE_SUBFOLDER)
        folder.mkdir(parents=True, exist_ok=True)
        for left_by_killed_run in folder.glob("*.partial"):
            with suppress(OSError):
                if time.time() - left_by_killed_run.stat().st_mtime > ABANDONED_AFTER_S:
                    left_by_killed_run.unlink()
        path = folder / f"{uuid.uuid4().hex}.partial"
        try:
            yield path
        finally:
            path.unlink(missing_ok=True)

    def add(self, key: str, tokens: TokenFile, scratch: Path) -> None:
        with files.as_os_error(self.root):
            if files.is_remote(self.root):
                files.copy_file(scratch, self.location_of(tokens))
            else:
                files.publish(scratch, Path(self.location_of(tokens)))
            self._write_record(key, tokens, files.size_and_stamp(self.location_of(tokens))[1])

    def _location(self, name: str) -> str:
        return os.path.join(self.root, CACHE_SUBFOLDER, name)

    def _write_record(self, key: str, tokens: TokenFile, stamp: str) -> None:
        content = json.dumps({"version": FORMAT_VERSION, "tokens": asdict(tokens), "stamp": stamp})
        files.write_file(self._location(f"{key}.json"), content)

    def _verified_entry(self, key: str) -> TokenFile | None:
        with files.open_file(self._location(f"{key}.json")) as file:
            content = file.read()
        try:
            record = json.loads(content)
            version = int(record["version"])
            if version == FORMAT_VERSION:
                tokens, recorded_stamp = TokenFile(**record["tokens"]), record["stamp"]
        except (ValueError, KeyError, TypeError):
            return None
        if version > FORMAT_VERSION:
            raise InputError(
                f"The cache in {files.shown(self.root)} was written by a newer tpu-ray (format {version}; this one "
                f"reads {FORMAT_VERSION}). Upgrade, or set data.cache_dir to another folder."
            )
        if version < FORMAT_VERSION:
            return None
        location = self.location_of(tokens)
        size, stamp = files.size_and_stamp(location)
        if size != tokens.num_bytes:
            return None
        cheap_to_hash = size <= ALWAYS_HASHED_BYTES and not files.is_remote(location)
        if (cheap_to_hash or stamp != recorded_stamp) and files.sha256(location) != tokens.digest:
            return None
        if stamp != recorded_stamp:
            # Saves the next run from hashing it again. A read-only cache is still good to use.
            with suppress(OSError), files.as_os_error(self.root):
                self._write_record(key, tokens, stamp)
        return tokens
