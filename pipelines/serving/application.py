"""One model's Serve application, from its start to its deletion."""

import inspect
import logging
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray import serve
from ray.exceptions import RayActorError
from ray.serve.exceptions import RayServeException

from pipelines.serving.instance import afterwards
from pipelines.serving.lease import NOT_SHARED, Lease
from pipelines.serving.replica import MakeModel, Replica
from tpu_ray.app import resource_of_this_node
from tpu_ray.core import InputError

# More than there are slots, so that one that comes free is filled at once.
_MAX_AT_THE_MODEL = 32
_MAX_WAITING = 256
_HEALTH_CHECK_PERIOD_S = 1


def deployment(resources: dict[str, float], **options: Any) -> Any:
    return serve.deployment(
        name="model",
        ray_actor_options={"num_cpus": 0, "resources": resources},
        max_ongoing_requests=_MAX_AT_THE_MODEL,
        max_queued_requests=_MAX_WAITING,
        health_check_period_s=_HEALTH_CHECK_PERIOD_S,
        graceful_shutdown_wait_loop_s=0.2,
        **options,
    )(Replica)


@contextmanager
def application(make_model: MakeModel, names: list[str], lease: Lease, route: str) -> Iterator[str]:
    """Gives its name, once it answers."""
    # Serve replaces an application of the same name, but refuses one on the same route.
    name = f"{route.strip('/').replace('/', '-') or 'model'}-{uuid.uuid4().hex[:6]}"
    # Older releases of Serve lack this option, and try three times.
    option = "max_constructor_retry_count"
    one_try: dict[str, Any] = {option: 1} if option in inspect.signature(serve.deployment).parameters else {}
    bound = deployment(resource_of_this_node(), **one_try).bind(make_model, names, lease, name)
    with afterwards(lambda: serve.delete(name)):
        try:
            serve.run(bound, name=name, route_prefix=route)
        except RayServeException as error:
            reason = getattr(error, "cause", error)
            raise InputError(f"Ray Serve refused the model: {reason} Choose another --route.") from None
        except RuntimeError as error:
            raise _why_not_started(name, lease) or error from None
        lease.take_failure()  # Of an earlier try, if there was one.
        yield name


def _why_not_started(name: str, lease: Lease) -> Exception | None:
    if failure := lease.take_failure():
        return failure
    # A replica that can't reach the lease has only the text of its traceback to say so.
    found = serve.status().applications.get(name)
    if found and any(NOT_SHARED in own.message for own in found.deployments.values()):
        return lease.not_shared()
    return None


def state(name: str) -> str | None:
    """In Serve's words. None once someone has deleted it, or stopped Serve."""
    try:
        found = serve.status().applications.get(name)
    except RayActorError:
        return None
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
