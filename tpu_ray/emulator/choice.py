"""What `--cluster auto|emulate|ADDRESS` means."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tpu_ray.cluster import ray_internals
from tpu_ray.cluster.connection import connected, ray_answers, ray_kept_quiet
from tpu_ray.cluster.dashboard_address import cluster_behind
from tpu_ray.diagnosis.finding import Cause, Diagnosis, GangError
from tpu_ray.emulator import registry
from tpu_ray.emulator.pod import Pod, emulate
from tpu_ray.host.probes.chips import count_chips
from tpu_ray.slices.shape import SliceShape


def find_cluster(choice: str) -> str | None:
    """The address of the running cluster that the choice stands for, if there is one."""
    if choice == "emulate":
        return None
    if choice != "auto":
        return choice
    if (address := os.environ.get("RAY_ADDRESS", "")) not in ("", "auto"):
        return address
    emulated = registry.pods()
    own = [address for address in ray_internals.local_cluster_addresses() if address not in emulated]
    return next(filter(ray_answers, registry.offered_addresses() + own), None)


@contextmanager
def joined(address: str) -> Iterator[None]:
    """Connects to a running cluster, with an emulated pod's own token if that is what it is."""
    if address.startswith(("http://", "https://")):
        address = cluster_behind(address)
    address = address.replace("localhost:", f"{registry.LOOPBACK}:")
    folder = registry.pods().get(address)
    variables = registry.client_variables(folder, address) if folder else {"RAY_ADDRESS": address}
    with ray_kept_quiet(), ray_internals.ray_settings({**variables}), connected(address):
        yield


@contextmanager
def cluster_for(
    choice: str, shape: SliceShape, status: Callable[[str], None], *, num_slices: int = 1, dashboard: bool = False
) -> Iterator[Pod | None]:
    """Gives the pod if one was emulated for this block."""
    if address := find_cluster(choice):
        with joined(address):
            yield None
        return
    if choice == "auto" and count_chips():
        raise GangError(
            Diagnosis(
                Cause.HOST_MISSING,
                "this machine has TPU chips, but no Ray cluster is running on it",
                "Run `ray start --head` on worker 0 and `ray start --address=WORKER_0:6379` on every other host. "
                "To leave the chips alone, use `--cluster emulate` (`cluster=emulate` in the pipeline).",
            )
        )
    reason = "No Ray cluster and no TPU here, so emulating" if choice == "auto" else "Emulating"
    status(f"{reason} a {shape.name} on this machine's CPU")
    with ray_kept_quiet(), emulate(shape.name, num_slices, dashboard=dashboard) as pod:
        yield pod
