"""What every framework does before its hosts meet."""

import os
import socket
import time

from tpu_ray.frameworks.protocol import RuntimeConfig

_RETRY_S = 0.01
_PROXIES = ("grpc_proxy", "https_proxy", "http_proxy")
_EXEMPTIONS = ("no_grpc_proxy", "no_proxy")


def await_coordinator(config: RuntimeConfig) -> None:
    """Clients that find the port closed back off for a second or more. The driver keeps the deadline."""
    if any(name in os.environ for name in _PROXIES):  # It would swallow the connection.
        exempt = next((os.environ[name] for name in _EXEMPTIONS if name in os.environ), "")
        os.environ[_EXEMPTIONS[0]] = f"{exempt},{config.coordinator[0]}".lstrip(",")
    while config.process_id != 0:
        try:
            socket.create_connection(config.coordinator, timeout=1).close()
            return
        except OSError:
            time.sleep(_RETRY_S)
