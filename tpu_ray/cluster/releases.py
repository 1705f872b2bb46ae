"""Refuses a Ray that tpu_ray can't work with."""

import platform

import ray

from tpu_ray.cluster import ray_internals
from tpu_ray.cluster.ray_internals import FIRST_RELEASE_WITH_TPU7X, FIRST_UNSUPPORTED_RELEASE, OLDEST_RELEASE
from tpu_ray.core.errors import Cause, Diagnosis, GangError
from tpu_ray.slices.shape import SliceShape


def require_supported_ray(shape: SliceShape | None = None) -> None:
    oldest, user = OLDEST_RELEASE, "tpu_ray"
    # Earlier releases leave such a host without the label that names its slice's type.
    if shape and shape.generation.name == "tpu7x":
        oldest, user = FIRST_RELEASE_WITH_TPU7X, f"a {shape.name}"
    if not ray_internals.is_at_least(oldest) or ray_internals.is_at_least(FIRST_UNSUPPORTED_RELEASE):
        wanted = f">={oldest},<{FIRST_UNSUPPORTED_RELEASE}"
        summary = f"this is Ray {ray.__version__}, and {user} needs Ray {wanted}"
        fix = f'Run `pip install "ray[default]{wanted}"`, with one release on the driver and on every node.'
        raise GangError(Diagnosis(Cause.VERSION_MISMATCH, summary, fix))


def require_clusters_versions(gcs: ray_internals.Gcs) -> None:
    if not (versions := gcs.versions_if_different()):
        return
    its_ray, its_python = versions
    summary = (
        f"the cluster runs Ray {its_ray} on Python {its_python}, "
        f"and this driver Ray {ray.__version__} on Python {platform.python_version()}"
    )
    fix = (
        f'Run the driver on Python {its_python} after `pip install "ray[default]=={its_ray}"`, or start it with '
        f"`ray job submit`, which uses the cluster's own. tpu_ray works with Ray {OLDEST_RELEASE} and later."
    )
    raise GangError(Diagnosis(Cause.VERSION_MISMATCH, summary, fix))
