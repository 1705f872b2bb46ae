"""Signal handlers that forked children don't inherit, and what Ctrl-C, SIGTERM and SIGHUP do to a driver."""

import os
import re
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

Handler = Callable[[int, FrameType | None], Any]

_ours: dict[int, Handler] = {}
_forking = threading.local()


def handle_in_this_process(number: int, handler: Handler) -> Any:
    """As `signal.signal`."""
    _ours[number] = handler
    return signal.signal(number, handler)


def catches(pid: int, number: int) -> bool:
    """Whether a process has a handler for the signal."""
    with suppress(OSError):
        caught = re.search(r"SigCgt:\s*(\w+)", Path(f"/proc/{pid}/status").read_text())
        return bool(caught and int(caught[1], 16) >> (number - 1) & 1)
    return False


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


class Interrupts:
    """The first signal raises KeyboardInterrupt, or while `deferred` only asks for a stop."""

    def __init__(self) -> None:
        self.received: signal.Signals | None = None
        self._announce: Callable[[str], None] | None = None

    @contextmanager
    def installed(self, on_second_ctrl_c: Callable[[], None]) -> Iterator[None]:
        def handle(number: int, frame: FrameType | None) -> None:
            if self.received:
                # A shutdown sends SIGHUP and SIGTERM together, and that must not cut the save short.
                if number == signal.SIGINT:
                    on_second_ctrl_c()
                return
            self.received = signal.Signals(number)
            if self._announce is None:
                raise KeyboardInterrupt
            # From a thread, since this handler may have interrupted a write.
            text = f"{self.received.name}: stopping once the run is saved. Press Ctrl-C again to exit at once."
            threading.Thread(target=self._announce, args=[text]).start()

        on_main_thread = threading.current_thread() is threading.main_thread()
        # nohup ignores SIGHUP on purpose.
        hangup = () if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else (signal.SIGHUP,)
        numbers = (signal.SIGINT, signal.SIGTERM, *hangup) if on_main_thread else ()
        before = {number: handle_in_this_process(number, handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    @contextmanager
    def deferred(self, announce: Callable[[str], None]) -> Iterator[None]:
        self._announce = announce
        try:
            yield
        finally:
            self._announce = None
