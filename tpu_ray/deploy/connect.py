"""What `--cluster auto|emulate|ADDRESS` means."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tpu_ray.cluster import ray_internals
from tpu_ray.cluster.connection import cluster_behind, connected, ray_answers, ray_kept_quiet
from tpu_ray.cluster.local import registry
from tpu_ray.cluster.local.single_host import ThisVm, single_host_ray
from tpu_ray.core.errors import GangError
from tpu_ray.deploy.remote import home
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
    """Connects to a running cluster, with its own token if it is an emulated pod or the one that `up` made."""
    if address.startswith(("http://", "https://")):
        address = cluster_behind(address)
    address = address.replace("localhost:", f"{registry.LOOPBACK}:")
    folder = registry.pods().get(address)
    variables = registry.client_variables(folder, address) if folder else {"RAY_ADDRESS": address}
    if address == home.cluster_address():
        variables = {**variables, **home.client_variables(), "RAY_AUTH_TOKEN": None}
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
    if choice == "auto" and (chips := count_chips()):
        vm = ThisVm.find(chips, os.environ)
        if obstacle := vm.why_not(shape, num_slices):
            raise GangError(obstacle)
        status(f"No Ray cluster here, so starting one on this {shape.name} until the command ends")
        with ray_kept_quiet(), single_host_ray(vm.shape or shape, vm.variables, dashboard) as token_file:
            if dashboard and ray_internals.HAS_TOKEN_AUTHENTICATION:
                status(f"Ray's token is in {token_file}")
            yield None
        return
    reason = "No Ray cluster and no TPU here, so emulating" if choice == "auto" else "Emulating"
    status(f"{reason} a {shape.name} on this machine's CPU")
    with ray_kept_quiet(), emulate(shape.name, num_slices, dashboard=dashboard) as pod:
        yield pod
