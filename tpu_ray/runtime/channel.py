"""Either end of the socket between a runtime and its actor."""

import os
import pickle
import socket
import struct
import threading
from contextlib import suppress
from typing import Any, Protocol

_LENGTH = struct.Struct("!Q")


class Sender(Protocol):
    def send(self, message: Any) -> None: ...


class Channel:
    def __init__(self, descriptor: int) -> None:
        self._socket = socket.socket(fileno=descriptor)
        self._socket.setblocking(True)
        self._socket.set_inheritable(False)
        self._reader = self._socket.makefile("rb")
        self._sending = threading.Lock()
        self._owner = os.getpid()

    def send(self, message: Any) -> None:
        # A forked data worker shares the socket but not the lock.
        if os.getpid() == self._owner:
            body = pickle.dumps(message, protocol=5)
            with self._sending:
                self._socket.sendall(_LENGTH.pack(len(body)) + body)

    def receive(self) -> Any:
        """None once the other end is gone, even in the middle of a message."""
        with suppress(ConnectionError):
            if len(header := self._reader.read(_LENGTH.size)) == _LENGTH.size:
                (length,) = _LENGTH.unpack(header)
                if len(body := self._reader.read(length)) == length:
                    return pickle.loads(body)
        return None

    def hang_up(self) -> None:
        """Wakes any thread that is sending or receiving."""
        self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._reader.close()
        self._socket.close()
