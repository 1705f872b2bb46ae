"""A KubeRay RayCluster with one TPU slice, for GKE."""

import re
from importlib.metadata import version
from typing import Any

from packaging.version import Version

from tpu_ray.core.errors import InputError
from tpu_ray.slices.shape import SliceShape, resolve_slice

_ACCELERATORS = {
    "v3": "tpu-v3-slice",
    "v4": "tpu-v4-podslice",
    "v5e": "tpu-v5-lite-podslice",
    "v5p": "tpu-v5p-slice",
    "v6e": "tpu-v6e-slice",
    "tpu7x": "tpu7x",
}
_TPU = "google.com/tpu"
# Shorter than Kubernetes allows, since KubeRay and the TPU webhook build host names from it.
_NAME = re.compile(r"[a-z]([a-z0-9-]{0,38}[a-z0-9])?")
_IMAGE = re.compile(r"\w[\w.:/@-]*", re.ASCII)


def shape_for_gke(slice_name: str, topology: str | None) -> SliceShape:
    usual = resolve_slice(slice_name)
    if usual.generation.name not in _ACCELERATORS:
        raise InputError(f"GKE has no {usual.generation.name} TPUs. On TPU VMs, use `tpu-ray up`.")
    shape = usual.as_seen(topology, usual.chips_per_host)
    if topology and (shape.topology_name != topology or len(shape.topology) != len(usual.topology)):
        raise InputError(f"{topology!r} is no topology of a {usual.name}, whose usual one is {usual.topology_name}.")
    bounds = shape.chips_per_host_bounds[: len(shape.topology)]
    if topology and any(side % per_host for side, per_host in zip(shape.topology, bounds, strict=True)):
        host = "x".join(map(str, bounds))
        raise InputError(f"{topology!r} is no topology of a {usual.name}: each side must divide by a host's {host}.")
    return shape


def _checked(name: str) -> str:
    if not _NAME.fullmatch(name):
        raise InputError(f"{name!r} can't be the name: use up to 40 of a-z, 0-9 and inner dashes, with a letter first.")
    return name


def _container(name: str, image: str, resources: dict[str, Any]) -> dict[str, Any]:
    if not _IMAGE.fullmatch(image):
        raise InputError(f"{image!r} is not the name of a container image.")
    return {"name": name, "image": image, "resources": resources}


def worker_group(shape: SliceShape, image: str, name: str | None = None) -> dict[str, Any]:
    """One replica is one slice. KubeRay turns the pod's chips into Ray's `TPU`, and the webhook names the hosts."""
    chips = shape.chips_per_host
    accelerator = "tpu-v3-device" if shape.name == "v3-8" else _ACCELERATORS[shape.generation.name]
    # No limit on CPU or memory: the pod has its node's chips, so it has the node.
    requests = {"cpu": str(8 * chips), "memory": f"{16 * chips}Gi", _TPU: str(chips)}
    return {
        "groupName": _checked(name or f"tpu-{shape.name}"),
        "replicas": 1,
        "minReplicas": 0,
        "maxReplicas": 1,
        "numOfHosts": shape.hosts,
        "rayStartParams": {},
        "template": {
            "spec": {
                "nodeSelector": {
                    "cloud.google.com/gke-tpu-accelerator": accelerator,
                    "cloud.google.com/gke-tpu-topology": shape.topology_name,
                },
                "tolerations": [{"key": _TPU, "operator": "Exists", "effect": "NoSchedule"}],
                "containers": [_container("ray-worker", image, {"requests": requests, "limits": {_TPU: str(chips)}})],
            }
        },
    }


def ray_cluster(shape: SliceShape, image: str, name: str | None = None) -> dict[str, Any]:
    if Version(version("ray")) < Version("2.52"):
        raise InputError(f"Token authentication needs Ray 2.52, and this is {version('ray')}. --worker-group works.")
    head = _container("ray-head", image, {kind: {"cpu": "2", "memory": "8Gi"} for kind in ("requests", "limits")})
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayCluster",
        "metadata": {"name": _checked(name or "tpu-ray")},
        "spec": {
            # KubeRay refuses token authentication without it.
            "rayVersion": version("ray"),
            "authOptions": {"mode": "token"},
            "headGroupSpec": {
                # KubeRay's default is every address. `kubectl port-forward` reaches loopback.
                "rayStartParams": {"dashboard-host": "127.0.0.1"},
                "template": {"spec": {"containers": [head]}},
            },
            "workerGroupSpecs": [worker_group(shape, image)],
        },
    }
