"""A private folder that the command shares with its replica, which runs on the same node."""

import fcntl
import pickle
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Lease:
    folder: Path

    @classmethod
    @contextmanager
    def held(cls) -> Iterator["Lease"]:
        with tempfile.TemporaryDirectory(prefix="tpu-ray-serve-", ignore_cleanup_errors=True) as folder:
            lease = cls(Path(folder))
            with (lease.folder / "lock").open("w") as lock:
                # This kind of lock is not inherited by a fork, and ends with its process, however that ends.
                fcntl.lockf(lock, fcntl.LOCK_EX)
                yield lease

    def wait_until_abandoned(self) -> None:
        """For another process than the holder."""
        with suppress(FileNotFoundError), (self.folder / "lock").open() as lock:
            fcntl.lockf(lock, fcntl.LOCK_SH)
        shutil.rmtree(self.folder, ignore_errors=True)

    def leave_failure(self, error: Exception) -> None:
        """Serve would pass it on only as the text of a traceback."""
        with suppress(OSError):
            (self.folder / "failure.partial").write_bytes(pickle.dumps(error))
            (self.folder / "failure.partial").replace(self.folder / "failure")

    def failure(self) -> Exception | None:
        path = self.folder / "failure"
        return pickle.loads(path.read_bytes()) if path.exists() else None
