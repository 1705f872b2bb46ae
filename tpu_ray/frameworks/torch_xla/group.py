"""The gloo process group between hosts, which checkpoints need on a TPU too."""

import fcntl
import ipaddress
import os
import socket
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from tpu_ray.frameworks.protocol import Launch
from tpu_ray.frameworks.rendezvous import await_coordinator

# The driver's deadlines give a better diagnosis than gloo's, so gloo's must not expire first.
_NEVER = timedelta(days=7)
_GET_INTERFACE_ADDRESS = 0x8915


def join_hosts(launch: Launch) -> None:
    """With explicit ranks: `xla://` would serve the store from whichever host the slice made process 0."""
    host, port = launch.coordinator
    # Left alone, gloo looks the machine's name up and listens there, which other hosts may not reach.
    if interface := _interface_with(launch.address):
        os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    listener = None
    if launch.process_id == 0:  # The store's own socket would listen on every address.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server(launch.coordinator, family=family).detach()
    await_coordinator(launch)
    store = dist.TCPStore(host, port, launch.num_hosts, launch.process_id == 0, _NEVER, master_listen_fd=listener)
    dist.init_process_group("gloo", store=store, rank=launch.process_id, world_size=launch.num_hosts, timeout=_NEVER)


def _interface_with(address: str) -> str | None:
    with suppress(ValueError):
        if ipaddress.ip_address(address).is_loopback:
            return "lo"
    with socket.socket(type=socket.SOCK_DGRAM) as asker:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                answer = fcntl.ioctl(asker, _GET_INTERFACE_ADDRESS, name.encode().ljust(40, b"\0"))
                if socket.inet_ntoa(answer[20:24]) == address:
                    return name
    return None
