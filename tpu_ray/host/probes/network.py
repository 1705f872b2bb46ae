"""Stands in for the runtimes' servers and clients, before they start, to see whether the hosts reach each other."""

import errno
import random
import selectors
import socket
import struct
import threading
import time
from collections import deque
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Self

import psutil

from tpu_ray.core.parallel import at_once
from tpu_ray.diagnosis.facts import Target
from tpu_ray.slices.identity import is_loopback

RAY_WORKER_PORTS = range(10002, 20000)
# Below Kubernetes' node ports and Linux's ephemeral ones, which any socket may get before the server has started.
_UNASSIGNED_PORTS = range(RAY_WORKER_PORTS.stop, 30000)
_BACKLOG = 4096
_MAX_PORT_TRIES = 200
_PAUSE_BEFORE_RETRY_S = 0.1
_LOOKUP_GRACE_S = 0.5
# A port may be drawn again before whoever was given it has bound it.
_promised: deque[int] = deque(maxlen=64)


class Listeners:
    """Accepts connections on the ports until closed. `taken` lists the ports that something else has."""

    def __init__(self, address: str, ports: list[int]) -> None:
        self.taken: list[int] = []
        with ExitStack() as opened:
            self._selector = opened.enter_context(selectors.DefaultSelector())
            self._stop, self._stopped = map(opened.enter_context, socket.socketpair())
            self._selector.register(self._stopped, selectors.EVENT_READ)
            for port in dict.fromkeys(ports):
                if server := _listen(address, port):
                    self._selector.register(opened.enter_context(server), selectors.EVENT_READ, server)
                else:
                    self.taken.append(port)
            self._opened = opened.pop_all()
        self._thread = threading.Thread(target=self._answer, name="tpu-ray-listeners", daemon=True)
        self._thread.start()

    def close(self) -> None:
        with suppress(OSError):  # Closed already.
            self._stop.shutdown(socket.SHUT_RDWR)
        self._thread.join()
        self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _answer(self) -> None:
        while True:
            for key, _ in self._selector.select():
                if key.fileobj is self._stopped:
                    return
                with suppress(OSError):
                    _reset(key.data.accept()[0])


def free_port(address: str, preferred: int | None = None) -> int:
    """A port that nothing has now, and that no Ray worker will take."""
    # Processes whose user has seeded `random` must not all draw the same.
    drawn = [port for port in random.SystemRandom().sample(_UNASSIGNED_PORTS, _MAX_PORT_TRIES) if port not in _promised]
    for port in [preferred, *drawn] if preferred and preferred not in RAY_WORKER_PORTS else drawn:
        if server := _listen(address, port):
            server.close()
            _promised.append(port)
            return port
    raise OSError(
        errno.EADDRINUSE, f"{address} has no free port from {_UNASSIGNED_PORTS[0]} to {_UNASSIGNED_PORTS[-1]}"
    )


def listening_ports(pid: int) -> list[int]:
    connections = psutil.Process(pid).net_connections("tcp")
    return sorted({each.laddr.port for each in connections if each.status == psutil.CONN_LISTEN})


def dial(targets: list[Target], timeout_s: float = 1.5) -> list[Target]:
    """The targets that could not be reached, each with its `error`. One lost packet or late thread is not a failure."""
    failed = _dial_once(targets, timeout_s)
    if failed:
        time.sleep(_PAUSE_BEFORE_RETRY_S)
        failed = _dial_once(failed, timeout_s)
    return failed


def _dial_once(targets: list[Target], timeout_s: float) -> list[Target]:
    outcomes = at_once(lambda target: _connect(target, timeout_s), targets, timeout_s + _LOOKUP_GRACE_S)
    late = (
        outcomes.get(target, replace(target, error="the look-up did not finish", unsure=True)) for target in targets
    )
    return [target for target in late if target]


def _connect(target: Target, timeout_s: float) -> Target | None:
    """None if it answers. The kernel completes a handshake however busy either process is."""
    try:
        # IPv4 first: a name may also have an IPv6 address that the cluster does not route.
        family, kind, _, _, address = min(socket.getaddrinfo(target.host, target.port, type=socket.SOCK_STREAM))
    except (OSError, UnicodeError) as error:
        return replace(target, error=f"the name does not resolve ({error})", unsure=True)
    try:
        with socket.socket(family, kind) as client:
            client.settimeout(timeout_s)
            client.connect(address)
            _reset(client)
    except ConnectionResetError:
        return None  # Accepted, and the listener hung up first. A firewall's reset reads as a refusal.
    except OSError as error:
        return replace(target, error=error.strerror or f"no answer in {timeout_s:g} s", unsure=False)
    return None


def _listen(address: str, port: int) -> socket.socket | None:
    """None if the port can't be had."""
    # Peers come by host name, which may lead to another interface than Ray's. libtpu listens on them all.
    local = is_loopback(address)
    both = not local and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in address else socket.AF_INET
    try:
        where = (address if local else "", port)
        server = socket.create_server(where, family=family, backlog=_BACKLOG, dualstack_ipv6=both)
    except OSError as error:
        if error.errno in (errno.EADDRINUSE, errno.EACCES):
            return None
        raise
    server.setblocking(False)
    return server


def _reset(connection: socket.socket) -> None:
    """An orderly close would leave the port in TIME_WAIT, and the real server could not bind it."""
    with connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
