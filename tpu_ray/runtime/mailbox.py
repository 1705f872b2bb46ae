"""Holds a runtime's latest progress for its actor. A message on the channel would wake the actor twice a step."""

import os
import pickle
import socket
from contextlib import suppress
from typing import Any

_LONGEST_MESSAGE = 2**18


class Mailbox:
    """Both processes hold both ends of a datagram socket, so the writer can take back what has not been read."""

    def __init__(self, inlet: int, outlet: int) -> None:
        self._inlet, self._outlet = socket.socket(fileno=inlet), socket.socket(fileno=outlet)
        for end in (self._inlet, self._outlet):
            end.setblocking(False)
            end.set_inheritable(False)
        self._owner = os.getpid()

    @classmethod
    def create(cls) -> "Mailbox":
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
            while later := self._outlet.recv(_LONGEST_MESSAGE):  # A signal handler's `put` may leave two.
                body = later
        return pickle.loads(body) if body else None

    def close(self) -> None:
        self._inlet.close()
        self._outlet.close()
