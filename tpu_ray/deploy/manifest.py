"""A KubeRay RayCluster with TPU slices, for GKE."""

import re
from importlib.metadata import version
from typing import Any

from packaging.version import Version

from tpu_ray.core.errors import InputError
from tpu_ray.deploy.remote.node import NODE_VARIABLES
from tpu_ray.slices.inventory import POD_TYPE_LABEL
from tpu_ray.slices.shape import SliceShape, resolve_slice
from tpu_ray.tracking.ray_job import RECORDS_VARIABLE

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
_CLAIM = re.compile(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?")
# Kubernetes and Ray each allow 30 s after a notice, which is too little to save a large model.
_GRACE_S = 600
_DRAIN_S = _GRACE_S - 10
_RUNS = "/runs"
# The driver compiles for `fit`, and keeps a downloaded model, the token files and an export on its disk.
_HEAD = {"cpu": "4", "memory": "24Gi"}
_HEAD_DISK = "40Gi"
_DEFAULT_LAUNCHES = 10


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


def _variables(**values: object) -> list[dict[str, str]]:
    return [{"name": name, "value": str(value)} for name, value in values.items()]


def worker_group(
    shape: SliceShape, image: str, name: str | None = None, max_slices: int | None = None
) -> dict[str, Any]:
    """One replica is one slice. KubeRay turns the pod's chips into Ray's `TPU`, and the webhook names the hosts."""
    if max_slices and shape.generation.name == "v3":
        raise InputError("Ray's autoscaler does not know GKE's v3 nodes. Leave --max-slices out.")
    chips = shape.chips_per_host
    accelerator = "tpu-v3-device" if shape.name == "v3-8" else _ACCELERATORS[shape.generation.name]
    # No limit on CPU or memory: the pod has its node's chips, so it has the node.
    requests = {"cpu": str(8 * chips), "memory": f"{16 * chips}Gi", _TPU: str(chips)}
    container = _container("ray-worker", image, {"requests": requests, "limits": {_TPU: str(chips)}})
    container["env"] = _variables(RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S=_DRAIN_S, **NODE_VARIABLES)
    return {
        "groupName": _checked(name or f"tpu-{shape.name}"),
        "replicas": 0 if max_slices else 1,
        "minReplicas": 0,
        "maxReplicas": max_slices or 1,
        "numOfHosts": shape.hosts,
        # The autoscaler knows no labels but these of a node that it has yet to add.
        "labels": {POD_TYPE_LABEL: shape.pod_type},
        "rayStartParams": {},
        "template": {
            "spec": {
                "nodeSelector": {
                    "cloud.google.com/gke-tpu-accelerator": accelerator,
                    "cloud.google.com/gke-tpu-topology": shape.topology_name,
                },
                "tolerations": [{"key": _TPU, "operator": "Exists", "effect": "NoSchedule"}],
                "terminationGracePeriodSeconds": _GRACE_S,
                "containers": [container],
            }
        },
    }


def _head_pod(image: str, claim: str | None) -> dict[str, Any]:
    resources = {"requests": _HEAD | {"ephemeral-storage": _HEAD_DISK}, "limits": dict(_HEAD)}
    container = _container("ray-head", image, resources)
    spec: dict[str, Any] = {"containers": [container]}
    if claim is not None:
        if not _CLAIM.fullmatch(claim):
            raise InputError(f"{claim!r} is not the name of a PersistentVolumeClaim. `kubectl get pvc` lists them.")
        container["workingDir"] = _RUNS
        container["env"] = _variables(**{RECORDS_VARIABLE: _RUNS, "XDG_CACHE_HOME": f"{_RUNS}/.cache"})
        container["volumeMounts"] = [{"name": "runs", "mountPath": _RUNS}]
        spec["volumes"] = [{"name": "runs", "persistentVolumeClaim": {"claimName": claim}}]
        # A new disk is root's, and an image's user may not be. Kubernetes adds this group to both.
        spec["securityContext"] = {"fsGroup": 100, "fsGroupChangePolicy": "OnRootMismatch"}
    # GKE would otherwise move the head, and with it the driver, to empty a node that it finds underused.
    return {"metadata": {"annotations": {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}}, "spec": spec}


def _autoscaling(shape: SliceShape, max_slices: int) -> dict[str, Any]:
    """Version 1 takes a count of hosts for one of slices. Version 2 drops a slice that is not launched in one go."""
    launches = max(_DEFAULT_LAUNCHES, shape.hosts * max_slices)
    options = {"version": "v2", "env": _variables(AUTOSCALER_MAX_CONCURRENT_LAUNCHES=launches)}
    return {"enableInTreeAutoscaling": True, "autoscalerOptions": options}


def ray_cluster(
    shape: SliceShape, image: str, name: str | None = None, max_slices: int | None = None, claim: str | None = None
) -> dict[str, Any]:
    if Version(version("ray")) < Version("2.52"):
        raise InputError(f"Token authentication needs Ray 2.52, and this is {version('ray')}. --worker-group works.")
    return {
        "apiVersion": "ray.io/v1",
        "kind": "RayCluster",
        "metadata": {"name": _checked(name or "tpu-ray")},
        "spec": {
            # KubeRay refuses token authentication without it.
            "rayVersion": version("ray"),
            "authOptions": {"mode": "token"},
            **(_autoscaling(shape, max_slices) if max_slices else {}),
            "headGroupSpec": {
                # KubeRay's default is every address. `kubectl port-forward` reaches loopback.
                "rayStartParams": {"dashboard-host": "127.0.0.1"},
                "template": _head_pod(image, claim),
            },
            "workerGroupSpecs": [worker_group(shape, image, max_slices=max_slices)],
        },
    }
