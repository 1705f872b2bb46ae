"""The cluster's one Ray Serve instance, which may well be someone else's."""

import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import ray
from ray import serve
from ray.exceptions import RayActorError
from ray.serve.exceptions import RayServeException

from tpu_ray.app import free_port, is_loopback, ray_kept_quiet, serve_http_options, serve_only_listens_at
from tpu_ray.core import InputError, host_and_port

_LOOPBACK, _USUAL_PORT = "127.0.0.1", 8000


@contextmanager
def serve_instance(host: str | None, port: int | None) -> Iterator[str]:
    """Gives its URL. One that is started here is stopped again, unless others have come to use it."""
    with ExitStack() as undo:
        if not serve_http_options():
            address = {
                "host": host or _LOOPBACK,
                "port": _free(host or _LOOPBACK, _USUAL_PORT if port is None else port),
            }
            undo.enter_context(afterwards(_stop_if_unused))
            # Older releases would listen on the head alone, and this node may be another.
            serve.start(proxy_location="EveryNode", http_options=address)
        # Asked again, since Serve ignores the options of whoever comes second.
        running = serve_http_options()
        _require_match(running.host, running.port, host, port)
        scheme = "https" if getattr(running, "ssl_certfile", None) else "http"
        reachable = _reachable(running.host, serve_only_listens_at())
        yield f"{scheme}://{host_and_port((reachable, running.port))}{running.root_path}"


@contextmanager
def afterwards(clean_up: Callable[[], None]) -> Iterator[None]:
    """Not if Serve has gone, or this process has left the cluster: Serve's API would then start a Ray."""
    cluster = ray.get_runtime_context().gcs_address
    try:
        yield
    finally:
        if ray.is_initialized() and ray.get_runtime_context().gcs_address == cluster:
            with suppress(RayActorError, RayServeException):
                clean_up()


def _stop_if_unused() -> None:
    if not serve.status().applications:
        # Serve's controller kills itself in mid-call, and Ray would report that call as failed.
        with ray_kept_quiet():
            serve.shutdown()


def _require_match(their_host: str | None, their_port: int, host: str | None, port: int | None) -> None:
    if their_host is None:
        raise InputError("Ray Serve already runs on this cluster, with HTTP turned off.")
    host_fits = host == their_host or (is_loopback(host or _LOOPBACK) and is_loopback(their_host))
    if not host_fits or port not in (None, 0, their_port):
        raise InputError(
            f"Ray Serve already runs on this cluster, and all its applications listen on {their_host}, port "
            f"{their_port}. To serve the model there, give --host {their_host} --port {their_port}."
        )


def _free(host: str, port: int) -> int:
    """Serve itself would retry a port that is taken for a minute, or share it with another cluster's Serve."""
    try:
        chosen = port or free_port(host)
        with socket.create_server((host, chosen), family=socket.AF_INET6 if ":" in host else socket.AF_INET):
            return chosen
    except OSError as error:
        raise InputError(f"Can't listen on {host}, port {port}: {error}. Choose another --host or --port.") from None


def _reachable(host: str, distant_head: str | None) -> str:
    """How this node reaches a Serve that listens on `host`."""
    if distant_head and is_loopback(host):
        raise InputError(
            f"Ray Serve already runs on this cluster, and listens only on the loopback of its head, {distant_head}. "
            "Run this command there, or restart Serve with proxy_location EveryNode."
        )
    return {"0.0.0.0": distant_head or _LOOPBACK, "::": distant_head or "::1"}.get(host, host)
