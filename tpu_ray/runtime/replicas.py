"""Lets a whole script run as one of a launcher's replicas, which is never a main thread and may have siblings."""

import builtins
import os
import signal
import sys
import threading
from contextlib import nullcontext
from types import FrameType
from typing import Any

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_importing = threading.RLock()


def replica_builtins() -> dict[str, Any]:
    """Lazy modules such as transformers fail if two threads import from them at once."""

    def import_in_turn(name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        # torch's native code looks modules up through this too, and deadlocks if it has to wait meanwhile.
        with _importing if fromlist or name not in sys.modules else nullcontext():
            return builtins.__import__(name, globals, locals, fromlist, level)

    return {**vars(builtins), "__import__": import_in_turn}


def share_signals() -> None:
    """On the main thread. From now on others may call `signal.signal` too, and it runs each one's handler."""
    install = signal.signal
    handlers: dict[int, dict[int, Any]] = {number: {} for number in _SIGNALS}

    def dispatch(number: int, frame: FrameType | None) -> None:
        if not (own := [handler for handler in handlers[number].values() if handler is not signal.SIG_DFL]):
            install(number, before[number])
            signal.raise_signal(number)
        exits = []
        for handler in filter(callable, own):
            try:
                handler(number, frame)
            except SystemExit as ending:
                exits.append(ending.code if isinstance(ending.code, int) else int(ending.code is not None))
        if exits:  # Raised here, it would only wait for the replicas.
            os._exit(max(exits))

    def register(number: int, handler: Any) -> Any:
        if number not in handlers or threading.current_thread() is threading.main_thread():
            return install(number, handler)
        previous = handlers[number].get(threading.get_ident(), signal.SIG_DFL)
        handlers[number][threading.get_ident()] = handler
        return previous

    before: dict[int, Any] = {number: install(number, dispatch) for number in _SIGNALS}
    signal.signal = register  # type: ignore[assignment]
