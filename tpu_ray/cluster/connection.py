"""Connecting this process to a Ray cluster that is already running."""

import logging
import signal
import socket
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from typing import Any, TextIO
from urllib.parse import urlsplit

import psutil
import ray

from tpu_ray.cluster import ray_internals
from tpu_ray.cluster.releases import require_clusters_versions, require_supported_ray
from tpu_ray.core.errors import InputError

MAX_DIALS = 256
_DIAL_TIMEOUT_S = 3

SUBMIT_INSTEAD = "From here, start the command with `ray job submit --working-dir . -- COMMAND`."
_GCS_FLAG = "--gcs-address="


def answers(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), _DIAL_TIMEOUT_S).close()
    except (OSError, OverflowError):
        return False
    return True


def ray_answers(address: str) -> bool:
    host, _, port = address.rpartition(":")
    return port.isdecimal() and answers(host.strip("[]"), int(port))


class _WithoutRay:
    """Ray's own threads print about nodes and workers, whatever `log_to_driver` says. That goes to the log."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        if not threading.current_thread().name.startswith("ray_"):
            return self._stream.write(text)
        if text.strip():
            logging.getLogger("tpu_ray.ray").info("%s", text.rstrip())
        return len(text)

    def close(self) -> None:
        """The stream is only borrowed. absl closes the one that it was imported under when logging is set up anew."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def ray_kept_quiet() -> Iterator[None]:
    stdout: Any = _WithoutRay(sys.stdout)
    stderr: Any = _WithoutRay(sys.stderr)
    with redirect_stdout(stdout), redirect_stderr(stderr):
        yield


@contextmanager
def _own_sigterm_handler_kept() -> Iterator[None]:
    """Ray puts in one that exits at once, with no time for a save."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _check_cluster(gcs: ray_internals.Gcs, address: str) -> None:
    """Depending on its release, Ray would retry for a minute and then hide the reason, or abort the process."""
    require_clusters_versions(gcs)
    if not gcs.has_node_here():
        raise InputError(
            f"The cluster at {address} has no node on this machine, and a driver needs one. {SUBMIT_INSTEAD}"
        )


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Leaves the cluster running afterwards."""
    require_supported_ray()
    if "://" in address:
        raise InputError(
            f"{address} is not the address of a Ray cluster's GCS, such as 10.0.0.2:6379. {SUBMIT_INSTEAD}"
        )
    # Ray itself would retry for minutes.
    if not ray_answers(address):
        raise InputError(f"No Ray cluster answers at {address!r}. Give auto, emulate or a cluster's HOST:PORT.")
    try:
        gcs = ray_internals.Gcs(address)
        _check_cluster(gcs, address)
        with _own_sigterm_handler_kept(), gcs.head_preferred():
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except ray_internals.REFUSALS as error:
        raise InputError(f"Could not join the Ray cluster at {address}: {error}") from error
    try:
        yield
    finally:
        with _own_sigterm_handler_kept():
            ray.shutdown()


def cluster_behind(url: str) -> str:
    """The HOST:PORT of the dashboard's cluster, which must have a node on this machine.

    `ray job` takes RAY_ADDRESS as a dashboard's URL, so users have it set to one.
    """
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
