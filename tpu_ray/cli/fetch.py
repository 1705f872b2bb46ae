"""tpu-ray fetch."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tpu_ray.core.errors import Cause, Diagnosis, GangError, InputError, newer_format
from tpu_ray.core.text import size
from tpu_ray.core.transfer import File, download
from tpu_ray.deploy.connect import find_cluster, joined
from tpu_ray.tracking.outcome import caught
from tpu_ray.tracking.terminal import Terminal

KEPT_FILE = "kept_on_hosts.json"


def _describe(paths: dict[str, str]) -> list[File]:
    return [File(Path(path), name, Path(path).stat().st_size) for name, path in paths.items()]


@ray.remote(num_cpus=0)
def _fetch(function: Callable[..., Any], *args: Any) -> Any:
    return function(*args)


def _on_node(node_id: str, function: Callable[..., Any], *args: Any) -> Any:
    """It takes no chips, so another job may have the slice."""
    there = NodeAffinitySchedulingStrategy(node_id, soft=False)
    return ray.get(_fetch.options(scheduling_strategy=there).remote(function, *args))


def _node_of(host: dict[str, Any]) -> str:
    """A VM gets a new node when its Ray restarts."""
    alive = [node for node in ray.nodes() if node["Alive"]]
    same = (node["NodeID"] for node in alive if node["NodeManagerAddress"] == host["address"])
    own = host["node_id"]
    return str(own if any(node["NodeID"] == own for node in alive) else next(same, own))


def fetch_results(folder: Path, cluster: str, ranks: list[int] | None) -> int:
    terminal = Terminal()
    with caught(terminal) as outcome:
        try:
            kept = json.loads((folder / KEPT_FILE).read_text())
        except (OSError, ValueError):
            raise InputError(f"{folder} is not the folder of a script that has left files on its hosts.") from None
        if kept["version"] > 1:
            raise newer_format(folder / KEPT_FILE, kept["version"], 1)
        if not (hosts := [host for host in kept["hosts"] if not ranks or host["rank"] in ranks]):
            raise InputError(f"Files have stayed only on hosts {[host['rank'] for host in kept['hosts']]}.")
        if not (address := find_cluster(cluster)):
            raise InputError("No Ray cluster is running here. Give --cluster ADDRESS.")
        with joined(address):
            for host in hosts:
                run, target = partial(_on_node, _node_of(host)), folder / "files" / f"host{host['rank']}"
                try:
                    download(files := run(_describe, host["files"]), target, run)
                except RayError as error:
                    fix = f"See with `tpu-ray status` whether {host['address']} is still there."
                    summary = "its files can't be read"
                    raise GangError(Diagnosis(Cause.HOST_LOST, summary, fix, [host["rank"]], str(error))) from None
                terminal.say(f"{size(sum(file.num_bytes for file in files))} from host {host['rank']}: {target}")
    return outcome.exit_code
