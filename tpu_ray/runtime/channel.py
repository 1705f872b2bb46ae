"""The two sockets between a runtime and its actor: one for messages, and one for the latest progress."""

import os
import pickle
import socket
import threading
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, Protocol

_MAX_MESSAGE = 2**18


class Sender(Protocol):
    """Where a runtime, or a child of it, sends its messages."""

    def send(self, message: Any) -> None: ...


class Channel:
    """Either end of the socket that carries pickled messages."""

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


class ProgressSlot:
    """Both processes hold both ends of a datagram socket, so the writer can take back what has not been read.

    A message for each change would wake the actor twice a step.
    """

    def __init__(self, inlet: int, outlet: int) -> None:
        self._inlet, self._outlet = socket.socket(fileno=inlet), socket.socket(fileno=outlet)
        for end in (self._inlet, self._outlet):
            end.setblocking(False)
            end.set_inheritable(False)
        self._owner = os.getpid()

    @classmethod
    def create(cls) -> "ProgressSlot":
        inlet, outlet = socket.socketpair(type=socket.SOCK_DGRAM)
        return cls(inlet.detach(), outlet.detach())

    @property
    def descriptors(self) -> list[int]:
        return [self._inlet.fileno(), self._outlet.fileno()]

    def put(self, message: Any) -> None:
        if os.getpid() == self._owner:  # A forked data worker does not speak for the runtime.
            body = pickle.dumps(message)
            with suppress(BlockingIOError):
                self._outlet.recv(1)
            self._inlet.send(body)

    def take(self) -> Any:
        """None if nothing has been put since the last time."""
        body = b""
        with suppress(OSError):
            while later := self._outlet.recv(_MAX_MESSAGE):  # A signal handler's `put` may leave two.
                body = later
        return pickle.loads(body) if body else None

    def close(self) -> None:
        self._inlet.close()
        self._outlet.close()
