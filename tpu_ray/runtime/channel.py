"""The runtime's end of the socket to its actor."""

import os
import pickle
import socket
import threading
from typing import Any, Protocol

from tpu_ray.runtime.messages import LENGTH, frame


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
            with self._sending:
                self._socket.sendall(frame(message))

    def receive(self) -> Any:
        """None once the actor is gone."""
        header = self._reader.read(LENGTH.size)
        return pickle.loads(self._reader.read(*LENGTH.unpack(header))) if header else None
