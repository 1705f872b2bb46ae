"""Either end of the socket between a runtime and its actor."""

import os
import pickle
import socket
import threading
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, Protocol


class Sender(Protocol):
    def send(self, message: Any) -> None: ...


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._socket.set_inheritable(False)
        self._reader = self._socket.makefile("rb")
        # Through files, pickle makes no copy of large bytes.
        self._writer = SimpleNamespace(write=self._socket.sendall)
        self._sending = threading.Lock()
        self._owner = os.getpid()

    def send(self, message: Any) -> None:
        # A forked data worker shares the socket but not the lock.
        if os.getpid() == self._owner:
            with self._sending:
                pickle.dump(message, self._writer, protocol=5)

    def receive(self) -> Any:
        """None once the other end is gone, even in the middle of a message."""
        with suppress(ConnectionError, EOFError, pickle.UnpicklingError):
            return pickle.load(self._reader)
        return None

    def hang_up(self) -> None:
        """Wakes any thread that is sending or receiving."""
        self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._reader.close()
        self._socket.close()
