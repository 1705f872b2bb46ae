"""Signal handlers that forked children don't inherit: `multiprocessing` ends its workers with SIGTERM, and waits."""

import os
import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

Handler = Callable[[int, FrameType | None], Any]

_ours: dict[int, Handler] = {}
_forking = threading.local()


def handle_in_this_process(number: int, handler: Handler) -> Any:
    """As `signal.signal`."""
    _ours[number] = handler
    return signal.signal(number, handler)


def _block() -> None:
    """Or a signal that reached the child before `_reset` would be lost."""
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, _ours)


def _unblock() -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _reset() -> None:
    for number, handler in _ours.items():
        if signal.getsignal(number) is handler:
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    _unblock()


os.register_at_fork(before=_block, after_in_parent=_unblock, after_in_child=_reset)
