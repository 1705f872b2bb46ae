"""A save that goes on beside the steps."""

import threading
from collections.abc import Callable
from typing import Any

SAVE_TIMEOUT_S = 3600.0


def failure_for_others(error: BaseException) -> str:
    """What the other hosts say of a save that failed here."""
    return f"Another host failed to save: {type(error).__name__}: {error}"


class BackgroundSave:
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
