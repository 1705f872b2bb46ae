"""One model's Serve application, from its start to its deletion."""

import logging
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import ray
from ray import serve
from ray.serve.exceptions import RayServeException

from pipelines.serving.hosted import OnCpu, OnSlice
from pipelines.serving.lease import Lease
from pipelines.serving.replica import Replica
from tpu_ray.errors import InputError

_MOST_AT_THE_MODEL = 8
_MOST_WAITING = 256
_HEALTH_CHECK_PERIOD_S = 1


@contextmanager
def application(host: Callable[[], OnCpu | OnSlice], lease: Lease, route: str) -> Iterator[str]:
    """Gives its name, once it answers."""
    # Serve replaces an application of the same name, but refuses one on the same route.
    name = f"{route.strip('/').replace('/', '-') or 'model'}-{uuid.uuid4().hex[:6]}"
    deployment = serve.deployment(
        name="model",
        ray_actor_options={
            "num_cpus": 0,
            "label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()},
        },
        max_ongoing_requests=_MOST_AT_THE_MODEL,
        max_queued_requests=_MOST_WAITING,
        max_constructor_retry_count=1,
        health_check_period_s=_HEALTH_CHECK_PERIOD_S,
        graceful_shutdown_wait_loop_s=0.2,
    )(Replica)
    try:
        try:
            serve.run(deployment.bind(host, lease, name), name=name, route_prefix=route)
        except RayServeException as error:
            reason = getattr(error, "cause", error)
            raise InputError(f"Ray Serve refused the model: {reason} Choose another --route.") from None
        except RuntimeError as error:
            raise lease.failure() or error from None
        yield name
    finally:
        serve.delete(name)


def state(name: str) -> str | None:
    """In Serve's words. None once someone has deleted it."""
    found = serve.status().applications.get(name)
    return found.status.value if found else None


@contextmanager
def serve_kept_quiet() -> Iterator[None]:
    """Serve sets its logger's level as it goes, so this takes a filter."""

    def is_serious(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    logger = logging.getLogger("ray.serve")
    logger.addFilter(is_serious)
    try:
        yield
    finally:
        logger.removeFilter(is_serious)
