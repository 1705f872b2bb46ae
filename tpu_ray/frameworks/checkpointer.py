"""What the frameworks' checkpointers share: a save in the background, and checks of what a checkpoint holds."""

import json
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tpu_ray.core.errors import InputError, newer_format

SAVE_TIMEOUT_S = 3600.0
JAX_MANIFEST = "arrays.json"
"""Only JAX's checkpoints have this file."""
JAX_FORMAT_VERSION = 1

_MAX_DIFFERENCES = 3


def failure_for_others(error: BaseException) -> str:
    """What the other hosts say of a save that failed here."""
    return f"Another host failed to save: {type(error).__name__}: {error}"


class BackgroundSave:
    """The base of a checkpointer: it writes on a thread, and keeps that thread's error."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        """Set by the thread if the save fails."""

    def saving(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def wait(self) -> None:
        """Returns once every host's part is written. Raises the save's error, once."""
        if self._thread is not None:
            self._thread.join()
        error, self._thread, self._error = self._error, None, None
        if error is not None:
            raise error

    def _in_background(self, work: Callable[..., None], *args: Any) -> None:
        self._thread = threading.Thread(target=work, args=args, name="checkpoint", daemon=True)
        self._thread.start()


def array_kind(dtype: object, shape: Iterable[int]) -> str:
    """'float32[8, 2]'. JAX's checkpoints store this."""
    return f"{dtype}{list(shape)}"


def require_same_arrays(location: str, saved: Mapping[str, str], wanted: Mapping[str, str]) -> None:
    """Both have each array's kind, by name."""
    differences = [
        f"{name} is {saved.get(name, 'absent')} there and {wanted.get(name, 'absent')} here"
        for name in sorted({*saved, *wanted})
        if saved.get(name) != wanted.get(name)
    ]
    if differences:
        more = f"; and {len(differences) - _MAX_DIFFERENCES} more" if len(differences) > _MAX_DIFFERENCES else ""
        raise InputError(f"{location} holds another kind of state: {'; '.join(differences[:_MAX_DIFFERENCES])}{more}")


def is_hyperparameter(name: str) -> bool:
    """By a scalar's path in the state. `optax.inject_hyperparams` keeps its own under `hyperparams`."""
    *parents, last = name.split("/")
    return last in ("lr", "learning_rate") or "hyperparams" in parents


def manifest_arrays(location: object, manifest: bytes) -> dict[str, str]:
    """Each array's type and shape, by its name in a JAX checkpoint."""
    content = json.loads(manifest)
    if content["version"] > JAX_FORMAT_VERSION:
        raise newer_format(location, content["version"], JAX_FORMAT_VERSION)
    return dict(content["arrays"])
