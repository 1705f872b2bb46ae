"""Checks that all hosts give Orbax one folder. Otherwise it waits for minutes, or saves what no host can load."""

import os
import time
import uuid
from functools import wraps
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any

from tpu_ray.core.errors import Cause, Diagnosis, GangError
from tpu_ray.core.files import is_remote

# A mount may take a moment to show another host's file.
_VISIBLE_S = 10
_WAIT_MS = 7 * 24 * 3600 * 1000


def watch_orbax(orbax: ModuleType) -> None:
    """Only the first save of a checkpointer is checked, so that all hosts count the same ones."""
    numbers = count()

    def watch(cls: Any) -> None:
        original = cls.save

        @wraps(original)
        def save(self: Any, directory: Any, *args: Any, **kwargs: Any) -> Any:
            # Otherwise it is meant for each host's own disk, or for some hosts only.
            is_for_all = getattr(self, "_primary_host", None) is not None and not getattr(
                self, "_active_processes", True
            )
            if is_for_all and not hasattr(self, "_tpu_ray_checked"):
                self._tpu_ray_checked = True
                _require_shared(os.fspath(directory), f"tpu_ray/folder/{next(numbers)}")
            return original(self, directory, *args, **kwargs)

        cls.save = save

    watch(orbax.Checkpointer)
    watch(orbax.AsyncCheckpointer)


def _require_shared(directory: str, key: str) -> None:
    import jax
    from jax._src.distributed import global_state

    client, parent = global_state.client, Path(directory).parent
    assert client is not None
    if jax.process_index() == 0:
        marker = parent / f".tpu-ray-{uuid.uuid4().hex}"
        if not is_remote(directory):
            parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
        client.key_value_set(key, f"{marker.name} {directory}")
        client.wait_at_barrier(f"{key}/seen", _WAIT_MS)
        marker.unlink(missing_ok=True)
        return
    name, _, theirs = client.blocking_key_value_get(key, _WAIT_MS).partition(" ")
    is_same = directory == theirs if is_remote(theirs) else Path(directory).name == Path(theirs).name
    if not is_same or not (is_remote(theirs) or _appears(parent / name)):
        raise GangError(
            Diagnosis(
                Cause.STORAGE_NOT_SHARED,
                "the script saves a checkpoint to another folder than process 0 does",
                "Give every host the same gs:// URL, or a folder on a mount that they share. Take a name that has the "
                "time in it from process 0, as with `multihost_utils.broadcast_one_to_all`.",
                evidence=f"process 0: {theirs}\nprocess {jax.process_index()}: {directory}",
            )
        )
    client.wait_at_barrier(f"{key}/seen", _WAIT_MS)


def _appears(path: Path) -> bool:
    deadline = time.monotonic() + _VISIBLE_S
    while not (found := path.exists()) and time.monotonic() < deadline:
        time.sleep(0.1)
    return found
