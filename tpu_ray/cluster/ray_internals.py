"""Every use of Ray's private API. A test fails when Ray moves any of it."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ray._private import ray_constants, services, state, utils, worker
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._raylet import AuthenticationTokenLoader, Config, GcsClient  # type: ignore[attr-defined]
from ray.core.generated import autoscaler_pb2


def free_resources_by_node() -> dict[str, dict[str, float]]:
    return dict(state.available_resources_per_node())


def draining_nodes() -> set[str]:
    return set(state.state.get_draining_nodes())


def drain_node(address: str, node_id: str) -> None:
    """Announces a preemption, as `ray start --block` does on SIGTERM."""
    reason = autoscaler_pb2.DRAIN_NODE_REASON_PREEMPTION  # type: ignore[attr-defined]
    GcsClient(address=address).drain_node(node_id, reason, b"preempted", 0)


def autoscaler_groups() -> list[tuple[dict[str, float], int]]:
    """Each kind of node that an autoscaler may add: its resources, and how many there may be (-1: any number)."""
    config = state.state.get_cluster_config()
    return [(dict(group.resources), group.max_count) for group in config.node_group_configs] if config else []


def local_cluster_addresses() -> list[str]:
    """Of the clusters with a node on this machine, the one that `ray start` began last first."""
    services.find_gcs_addresses.cache_clear()  # type: ignore[attr-defined]
    latest = utils.read_ray_address()
    return sorted(services.find_gcs_addresses(), key=lambda address: address != latest)


def dashboard_url() -> str | None:
    address = worker.get_dashboard_url()
    return f"http://{address}" if address else None


def ray_prints_actor_output() -> bool:
    return any(thread.name == "ray_print_logs" for thread in threading.enumerate())


@contextmanager
def ray_settings(variables: dict[str, str | None]) -> Iterator[None]:
    """Sets or unsets variables for a while. Ray reads some only once, so its copies are changed too."""
    before = {name: os.environ.get(name) for name in variables}
    was_multi_machine = ray_constants.ENABLE_RAY_CLUSTER
    _apply(variables)
    if os.environ.get(ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR) == "0":
        ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = was_multi_machine
        _apply(before)


def _apply(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    Config.initialize("")
    AuthenticationTokenLoader.instance().reset_cache()


def start_node(*, head: bool, **parameters: Any) -> Node:
    """`ray start` won't add a node to a cluster that is confined to loopback."""
    return Node(RayParams(**parameters), head=head, shutdown_at_exit=False, spawn_reaper=True)
