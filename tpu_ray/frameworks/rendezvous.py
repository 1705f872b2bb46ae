"""What every framework does before its hosts meet."""

import os
import socket
import time

from tpu_ray.frameworks.protocol import Launch

_RETRY_S = 0.01


def await_coordinator(launch: Launch) -> None:
    """Clients that find the port closed back off for a second or more. The driver keeps the deadline."""
    # A proxy would swallow the connection.
    exempt = os.environ.get("no_grpc_proxy") or os.environ.get("no_proxy", "")  # noqa: SIM112
    os.environ["no_grpc_proxy"] = ",".join(filter(None, (exempt, launch.coordinator[0])))  # noqa: SIM112
    while launch.process_id != 0:
        try:
            socket.create_connection(launch.coordinator, timeout=1).close()
            return
        except OSError:
            time.sleep(_RETRY_S)


def host_and_port(address: tuple[str, int]) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
