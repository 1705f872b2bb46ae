"""An emulated pod: real Ray nodes with a TPU host's labels, resources and variables."""

import atexit
import os
import threading
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

import ray

from tpu_ray.cluster import ray_internals
from tpu_ray.cluster.connection import connected
from tpu_ray.cluster.local.node import LocalNode
from tpu_ray.cluster.local.registry import new_cluster
from tpu_ray.cluster.releases import require_supported_ray
from tpu_ray.core.errors import GangError, InputError
from tpu_ray.core.markup import table
from tpu_ray.core.text import size
from tpu_ray.emulator.hardware import host_variables, install_chips
from tpu_ray.gang.gang import close_gangs
from tpu_ray.host.probes.memory import host_memory
from tpu_ray.slices.inventory import EMULATED_LABEL
from tpu_ray.slices.pci import HOST_ROOT_VARIABLE
from tpu_ray.slices.shape import SliceShape, resolve_slice

# A node, its actor and a runtime with a small model in it.
_BYTES_PER_HOST = 600 * 2**20
_BYTES_FOR_HEAD = 1200 * 2**20
# A thread for each core on each host would be far too many, as the hosts share the cores.
_SHARING_CORES = {"OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS", "1")}


class Pod:
    """What `emulate` gives. Hosts are named by rank: the worker id, counted on across slices."""

    def __init__(
        self, folder: Path, address: str, shape: SliceShape, host_env: Mapping[int, Mapping[str, str]]
    ) -> None:
        self.address = address
        self._folder = folder
        self._shape = shape
        self._host_env = host_env
        self._head: list[LocalNode] = []
        self._hosts: dict[int, LocalNode] = {}
        self._dashboard_url: str | None = None
        self._undo: ExitStack | None = None

    def close(self) -> None:
        """Closes this process's gangs, disconnects Ray and ends the hosts."""
        atexit.unregister(self.close)
        undo, self._undo = self._undo, None
        if undo:
            undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Emulated {self._shape.name}{f' at {self.address}' if self._undo else ', closed'}>"

    def _repr_html_(self) -> str:
        if not self._undo:
            return table(f"Emulated {self._shape.name}: closed", [])
        rows = [("Hosts", str(len(self._hosts))), ("Address", self.address)]
        if self._dashboard_url:
            rows += [("Dashboard", self._dashboard_url)]
            if ray_internals.HAS_TOKEN_AUTHENTICATION:
                rows += [("Its token is in", str(self._folder / "token"))]
        return table(f"Emulated {self._shape.name}", rows)

    def kill_host(self, rank: int) -> None:
        """Ends every process of the host at once, as when its VM is lost."""
        if not self._undo:
            raise InputError("The pod has been closed.")
        if rank not in self._hosts:
            raise InputError(f"The pod has no host {rank}.")
        self._hosts[rank].kill()

    def replace_host(self, rank: int) -> None:
        """Puts a new, empty VM in the host's place, as the cloud does after a loss."""
        self.kill_host(rank)
        self._boot_host(rank)
        self._hosts[rank].start_ray()

    def _start(self, num_hosts: int, dashboard: bool) -> None:
        head = LocalNode(self._folder, "head")
        no_idle_workers = {"enable_worker_prestart": False, "prestart_worker_first_driver": False}
        head.boot_head(self.address, dashboard, _system_config=no_idle_workers)
        self._head.append(head)
        for rank in range(num_hosts):
            self._boot_host(rank)
        head.start_ray()
        # Side by side, but not too many: a raylet gives up on its agents after a fixed 15 s.
        starting = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
        try:
            starts = {rank: starting.submit(host.start_ray) for rank, host in self._hosts.items()}
            failed = [rank for rank, start in starts.items() if start.exception()]
        finally:
            starting.shutdown(wait=False, cancel_futures=True)
        # On a busy machine even that can be too many, so each of these gets a second try by itself.
        for rank in failed:
            self._hosts[rank].kill()
            self._boot_host(rank)
            self._hosts[rank].start_ray()

    def _boot_host(self, rank: int) -> None:
        slice_index, worker_id = divmod(rank, self._shape.hosts)
        host = LocalNode(self._folder, f"host{rank}")
        install_chips(host.folder / "root", self._shape)
        variables = host_variables(self._shape, f"emulated-{self._shape.name}-{slice_index}", worker_id)
        # Ray asks the cloud's metadata address for any of its four variables that is empty.
        changes = {
            name: value for name, value in self._host_env.get(rank, {}).items() if value or name not in variables
        }
        host.boot(
            {**_SHARING_CORES, **variables, HOST_ROOT_VARIABLE: str(host.folder / "root"), **changes},
            head=False,
            gcs_address=self.address,
            num_cpus=2,
            resources={"TPU": self._shape.chips_per_host},
            labels={EMULATED_LABEL: "true"},
        )
        self._hosts[rank] = host

    def _stop(self) -> None:
        for machine in (*self._hosts.values(), *self._head):
            machine.kill()


def lose_and_replace(pod: Pod, node_id: str) -> None:
    """Plays the cloud: the node goes at once, and another takes its place a little later."""
    rank = next(rank for rank, host in pod._hosts.items() if host.node_id == node_id)
    pod.kill_host(rank)
    pod._boot_host(rank)

    def start() -> None:
        with suppress(GangError, OSError, ValueError):  # The pod may have been taken down meanwhile.
            pod._hosts[rank].start_ray()

    threading.Thread(target=start, daemon=True).start()


def _require_memory(shape: SliceShape, num_slices: int) -> None:
    hosts = shape.hosts * num_slices
    available = host_memory().bytes_available
    needed = _BYTES_FOR_HEAD + hosts * _BYTES_PER_HOST
    if needed > available:
        raise InputError(
            f"Emulating {shape.name} ({hosts} hosts) needs about {size(needed)} of memory, and {size(available)} is "
            f"available: enough for {max(0, available - _BYTES_FOR_HEAD) // _BYTES_PER_HOST} hosts. "
            "Choose a smaller slice."
        )


def emulate(
    name: str,
    num_slices: int = 1,
    host_env: Mapping[int, Mapping[str, str]] | None = None,
    *,
    dashboard: bool = True,
) -> Pod:
    """Starts a pod on this machine and connects Ray to it, until it is closed. `host_env` adds variables, by rank."""
    shape = resolve_slice(name)
    if num_slices < 1:
        raise InputError(f"num_slices must be at least 1, not {num_slices}.")
    num_hosts = shape.hosts * num_slices
    if unknown := [rank for rank in host_env or {} if rank not in range(num_hosts)]:
        raise InputError(f"host_env names host {unknown[0]!r}, but the ranks are 0 to {num_hosts - 1}.")
    if ray.is_initialized():
        raise InputError(
            "This process is already connected to Ray. Call pod.close() on an earlier pod, or else ray.shutdown()."
        )
    require_supported_ray(shape)
    _require_memory(shape, num_slices)
    with ExitStack() as undo:
        folder, address = undo.enter_context(new_cluster())
        pod = Pod(folder, address, shape, host_env or {})
        undo.callback(pod._stop)
        pod._start(num_hosts, dashboard)
        undo.enter_context(connected(pod.address))
        undo.callback(close_gangs)
        pod._dashboard_url = ray_internals.dashboard_url()
        pod._undo = undo.pop_all()
    atexit.register(pod.close)
    return pod
