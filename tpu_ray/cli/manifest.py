"""tpu-ray manifest."""

import yaml

from tpu_ray.core.errors import InputError
from tpu_ray.deploy.manifest import ray_cluster, shape_for_gke, worker_group
from tpu_ray.tracking.outcome import caught
from tpu_ray.tracking.terminal import Terminal


def print_manifest(
    slice_name: str,
    image: str,
    name: str | None,
    topology: str | None,
    group_only: bool,
    max_slices: int | None,
    volume: str | None,
) -> int:
    with caught(Terminal()) as outcome:
        shape = shape_for_gke(slice_name, topology)
        if group_only and volume is not None:
            raise InputError("--volume is for the head, which --worker-group leaves out.")
        manifest = (
            [worker_group(shape, image, name, max_slices)]
            if group_only
            else ray_cluster(shape, image, name, max_slices, volume)
        )
        print(yaml.safe_dump(manifest, sort_keys=False), end="")
    return outcome.exit_code
