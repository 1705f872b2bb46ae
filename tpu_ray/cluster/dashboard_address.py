"""`ray job` takes RAY_ADDRESS for the dashboard's URL, and a driver needs the address of the GCS."""

import socket
from contextlib import suppress
from urllib.parse import urlsplit

import psutil

from tpu_ray.cluster import ray_internals
from tpu_ray.errors import InputError

SUBMIT_INSTEAD = "From here, start the command with `ray job submit --working-dir . -- COMMAND`."
_GCS_FLAG = "--gcs-address="


def cluster_behind(url: str) -> str:
    """The HOST:PORT of the dashboard's cluster, which must have a node on this machine."""
    try:
        parts = urlsplit(url)
        host, port = parts.hostname or "", parts.port or (443 if parts.scheme == "https" else 80)
    except ValueError:  # Its message could quote a password.
        raise InputError("Write a dashboard's address as http://HOST:PORT.") from None
    addresses = _resolve(host)
    if any(map(_is_this_machine, addresses)):
        # It may be a tunnel to another cluster than the one that runs here.
        found = _served_on(port)
    else:
        local = ray_internals.local_cluster_addresses()
        found = [gcs for gcs in local if addresses & _resolve(gcs.rpartition(":")[0].strip("[]"))]
    if len(found) != 1:
        raise InputError(
            f"{parts.scheme}://{parts.netloc.rpartition('@')[2]} is a dashboard's address, and no node of its cluster "
            f"was found on this machine. {SUBMIT_INSTEAD} On a node, give the cluster's HOST:PORT, as in 10.0.0.2:6379."
        )
    return found[0]


def _resolve(host: str) -> set[str]:
    try:
        return {str(info[4][0]) for info in socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)}
    except (OSError, UnicodeError):
        return set()


def _is_this_machine(address: str) -> bool:
    try:
        with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as trial:
            trial.bind((address, 0))
    except OSError:
        return False
    return True


def _served_on(port: int) -> list[str]:
    for process in psutil.process_iter(["cmdline"]):
        named = [word.removeprefix(_GCS_FLAG) for word in process.info["cmdline"] or () if word.startswith(_GCS_FLAG)]
        with suppress(psutil.Error):
            sockets = process.net_connections("tcp") if named else []
            if any(each.status == psutil.CONN_LISTEN and each.laddr.port == port for each in sockets):
                return named[:1]
    return []
