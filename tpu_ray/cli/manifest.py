"""tpu-ray manifest."""

import yaml

from tpu_ray.deploy.manifest import ray_cluster, shape_for_gke, worker_group
from tpu_ray.tracking.outcome import caught
from tpu_ray.tracking.terminal import Terminal


def print_manifest(slice_name: str, image: str, name: str | None, topology: str | None, group_only: bool) -> int:
    with caught(Terminal()) as outcome:
        shape = shape_for_gke(slice_name, topology)
        manifest = [worker_group(shape, image, name)] if group_only else ray_cluster(shape, image, name)
        print(yaml.safe_dump(manifest, sort_keys=False), end="")
    return outcome.exit_code
