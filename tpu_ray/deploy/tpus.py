"""Finds the slices that a name stands for. To gcloud a slice is a node, and a queued resource may have several."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tpu_ray.core.errors import Cause, Diagnosis, GangError, InputError
from tpu_ray.deploy.transport import in_threads

Describe = Callable[[str, str], dict[str, Any]]
"""Takes NODE or QUEUED_RESOURCE, and a name."""

NODE, QUEUED_RESOURCE = "tpu-vm", "queued-resources"
# Each is a gcloud process, of some 100 MB.
MAX_AT_ONCE = 16


class NotFoundError(InputError):
    """The zone has nothing of that kind and name."""


@dataclass(frozen=True)
class Tpu:
    """One slice, and its workers' addresses in their order."""

    name: str
    addresses: tuple[str, ...] = ()
    external_addresses: tuple[str | None, ...] = ()


def find_tpus(name: str, describe: Describe, *, alone: bool = False) -> list[Tpu]:
    """In the same order whichever of them is named. `alone` leaves out the other slices of a node's resource."""
    try:
        node = describe(NODE, name)
    except NotFoundError as no_node:
        try:
            return _nodes_of(name, describe)
        except NotFoundError:
            raise InputError(f"{no_node}\nNor is there a queued resource of that name.") from None
    if node.get("multisliceNode") and node.get("queuedResource") and not alone:
        return _nodes_of(node["queuedResource"].rpartition("/")[2], describe)
    return [_ready(name, node)]


def _nodes_of(name: str, describe: Describe) -> list[Tpu]:
    resource = describe(QUEUED_RESOURCE, name)
    if (state := resource["state"].get("state")) != "ACTIVE":
        taken = state in ("SUSPENDING", "SUSPENDED") and resource["state"].get("stateInitiator") != "USER"
        is_over = state in ("SUSPENDING", "SUSPENDED", "FAILED", "DELETING")
        fix = "Make a new one." if is_over else "Wait until it is ACTIVE."
        cause = Cause.PREEMPTED if taken else Cause.HOST_MISSING
        raise GangError(Diagnosis(cause, f"the queued resource {name} is {state}", fix))
    names = {node for spec in resource["tpu"]["nodeSpec"] for node in _node_names(spec, name)}
    in_order = sorted(names, key=lambda node: (len(node), node))
    return in_threads(lambda node: _ready(node, describe(NODE, node)), in_order, MAX_AT_ONCE)


def _node_names(spec: dict[str, Any], resource: str) -> list[str]:
    """gcloud's own ssh expects an id in each spec. The API's reference has a count and a prefix in its place."""
    if node := spec.get("nodeId"):
        return [node]
    if several := spec.get("multisliceParams"):
        return [f"{several.get('nodeIdPrefix') or resource}-{index}" for index in range(several["nodeCount"])]
    raise InputError(f"The queued resource {resource} does not name its nodes. Give their VMs in --hosts.")


def _ready(name: str, node: dict[str, Any]) -> Tpu:
    if (state := node.get("state")) != "READY":
        cause = Cause.PREEMPTED if state == "PREEMPTED" else Cause.HOST_MISSING
        raise GangError(Diagnosis(cause, f"the TPU {name} is {state}", "Wait until it is READY, or make a new one."))
    # A worker has an endpoint on each of its networks. gcloud's ParseWorkerFlag takes the same stride.
    endpoints = node["networkEndpoints"][:: max(1, len(node.get("networkConfigs", ())))]
    return Tpu(
        name,
        tuple(endpoint["ipAddress"] for endpoint in endpoints),
        tuple(endpoint.get("accessConfig", {}).get("externalIp") for endpoint in endpoints),
    )
