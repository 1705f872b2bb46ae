"""The gloo process group between hosts, which checkpoints need on a TPU too."""

import ctypes
import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta

import torch.distributed as dist
from torch._C._distributed_c10d import TCPStore

from tpu_ray.frameworks.protocol import RuntimeConfig
from tpu_ray.frameworks.rendezvous import await_coordinator
from tpu_ray.slices.identity import is_loopback

# The driver's deadlines give a better diagnosis than gloo's, so gloo's must not expire first.
_NEVER = timedelta(days=7)
_GET_INTERFACE_ADDRESS = 0x8915
# The place of `retry` in this thread's resolver state; see <resolv.h>.
_ATTEMPTS = 1


def join_hosts(config: RuntimeConfig) -> None:
    """With explicit ranks: `xla://` would serve the store from whichever host the slice made process 0."""
    # Left alone, gloo looks the machine's name up and listens there, which other hosts may not reach.
    if interface := _interface_with(config.address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    store = open_store(config)
    dist.init_process_group("gloo", store=store, rank=config.process_id, world_size=config.num_hosts, timeout=_NEVER)


def open_store(config: RuntimeConfig) -> TCPStore:
    """Process 0 serves it."""
    host, port = config.coordinator
    listener = None
    if config.process_id == 0:  # The store's own socket would listen on every address.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server(config.coordinator, family=family).detach()
    await_coordinator(config)
    with _without_dns() if is_loopback(config.address) else nullcontext():
        return TCPStore(host, port, config.num_hosts, config.process_id == 0, _NEVER, master_listen_fd=listener)


@contextmanager
def _without_dns() -> Iterator[None]:
    """The store looks its address's name up for a log line, in a form that even for loopback goes to a DNS server."""
    libc = ctypes.CDLL(None)
    libc["__res_init"]()
    find_state = libc["__res_state"]
    find_state.restype = ctypes.POINTER(ctypes.c_int)
    state = find_state()
    attempts, state[_ATTEMPTS] = state[_ATTEMPTS], 0
    try:
        yield
    finally:
        state[_ATTEMPTS] = attempts


def _interface_with(address: str) -> str | None:
    if is_loopback(address):
        return "lo"
    with socket.socket(type=socket.SOCK_DGRAM) as asker:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                answer = fcntl.ioctl(asker, _GET_INTERFACE_ADDRESS, name.encode().ljust(40, b"\0"))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None
