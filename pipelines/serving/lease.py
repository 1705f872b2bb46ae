"""A private folder that the command shares with its replica, which runs on the same node."""

import fcntl
import os
import pickle
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tpu_ray.core import InputError
from tpu_ray.core.files import write_file

NOT_SHARED = "Ray's workers on this node can't use the command's temporary folder"


@dataclass(frozen=True)
class Lease:
    """Tells the replica whether its command still runs, and the command why a replica failed."""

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

    def require_shared(self) -> None:
        """For the replica, which would take a lease that it can't see for an abandoned one."""
        if not (os.access(self.folder / "lock", os.R_OK) and os.access(self.folder, os.W_OK)):
            raise self.not_shared()

    def not_shared(self) -> InputError:
        return InputError(
            f"{NOT_SHARED}, {self.folder}: they run as another user, or have a /tmp of their own. "
            "Run the command as the user who started Ray, with TMPDIR set to a folder that both see."
        )

    def wait_until_abandoned(self) -> None:
        """For another process than the holder."""
        with suppress(FileNotFoundError), (self.folder / "lock").open() as lock:
            fcntl.lockf(lock, fcntl.LOCK_SH)
        shutil.rmtree(self.folder, ignore_errors=True)

    def leave_failure(self, error: Exception) -> None:
        """Serve would pass it on only as the text of a traceback."""
        with suppress(OSError):
            if self.folder.exists():  # Otherwise the command has gone.
                write_file(self.folder / "failure", pickle.dumps(error))

    def take_failure(self) -> Exception | None:
        """The latest one, once."""
        try:
            taken = (self.folder / "failure").replace(self.folder / "failure.taken")
        except FileNotFoundError:
            return None
        failure: Exception = pickle.loads(taken.read_bytes())
        return failure
