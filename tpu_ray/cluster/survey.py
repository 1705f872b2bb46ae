"""Reads the cluster's TPU nodes from Ray."""

import getpass
import os
import socket
import uuid
from collections.abc import Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import ray
from ray.util.placement_group import PlacementGroup

from tpu_ray.cluster import ray_internals
from tpu_ray.cluster.connection import MAX_DIALS, answers
from tpu_ray.core.text import plain
from tpu_ray.slices.inventory import SLICE_LABEL, LiveSlice, TpuNode, group_into_slices


def _is_tpu_resource(name: str) -> bool:
    return name == "TPU" or (name.startswith("TPU-") and name.endswith("-head"))


def _group_holders(request: PlacementGroup | None, with_runs: bool) -> dict[str, str | None]:
    """None for a node on which only our own request to the autoscaler has landed."""
    holders: dict[str, str | None] = {}
    for group in ray.util.placement_group_table().values():
        if group["state"] not in ("CREATED", "RESCHEDULING"):
            continue
        job = group["placement_group_id"][-8:]
        run = plain(ray_internals.job_note(job)) if with_runs else ""
        for index, node_id in group["bundles_to_node_id"].items():
            if request and group["placement_group_id"] == request.id.hex():
                holders.setdefault(node_id, None)
            elif any(map(_is_tpu_resource, group["bundles"][index])):
                holders[node_id] = f"{plain(group['name']) or 'a placement group'} (Ray job {job}){run and f', {run}'}"
    return holders


def survey(
    avoid: Collection[str] = (), request: PlacementGroup | None = None, *, with_runs: bool = False
) -> list[LiveSlice]:
    """`avoid` holds the ids of nodes that are not to be used again. `with_runs` adds each holder's run and step."""
    leaving = ray_internals.draining_nodes() | set(avoid)
    free = ray_internals.free_resources_by_node()
    holders = _group_holders(request, with_runs)
    nodes = []
    for node in ray.nodes():
        node_id, resources = node["NodeID"], node["Resources"]
        if not node["Alive"] or SLICE_LABEL not in node["Labels"]:
            continue
        in_use = any(
            free.get(node_id, resources).get(name, 0) < total
            for name, total in resources.items()
            if _is_tpu_resource(name)
        )
        held_by = holders.get(node_id, "a task or actor (see `ray list actors`)" if in_use else None)
        address, port = node["NodeManagerAddress"], node["NodeManagerPort"]
        nodes.append(TpuNode(node_id, address, port, node["Labels"], resources, held_by, node_id in leaving))
    return group_into_slices(nodes)


def silent_nodes(slices: Iterable[LiveSlice]) -> set[str]:
    """Ray takes a quarter of a minute or more to declare a node dead, and meanwhile shows its chips as taken."""
    nodes = [node for live in slices for node in live.nodes]
    with ThreadPoolExecutor(MAX_DIALS) as pool:
        heard = pool.map(lambda node: answers(node.address, node.raylet_port), nodes)
        return {node.node_id for node, answered in zip(nodes, heard, strict=True) if not answered}


def holder_name() -> str:
    """For a placement group, so that a survey can say whose it is."""
    user = f"uid {os.getuid()}"
    with suppress(KeyError, OSError):  # Containers often run as a user without a name.
        user = getpass.getuser()
    return f"tpu_ray {user}@{socket.gethostname()} pid {os.getpid()} #{uuid.uuid4().hex[:6]}"
