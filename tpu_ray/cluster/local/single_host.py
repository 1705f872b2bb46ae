"""A machine with TPU chips and no Ray: whether it is a whole slice, and a Ray of our own on it if it is."""

import os
import shlex
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tpu_ray.cluster.connection import connected
from tpu_ray.cluster.local.node import LocalNode
from tpu_ray.cluster.local.registry import new_cluster
from tpu_ray.core.errors import Cause, Diagnosis, InputError
from tpu_ray.core.settings import setting
from tpu_ray.slices.identity import is_listed, parse_hostnames, parse_tpu_env, variables_from_metadata
from tpu_ray.slices.metadata import MetadataError, read_metadata
from tpu_ray.slices.shape import SliceShape, resolve_slice

_TPU_ENV = "instance/attributes/tpu-env"


@dataclass(frozen=True)
class ThisVm:
    """The slice that this machine says it belongs to."""

    shape: SliceShape | None
    """None if nothing says which slice the chips belong to."""
    variables: Mapping[str, str]
    remedy: str
    slices: int
    """That metadata says were created together."""

    @classmethod
    def find(cls, chips: int, env: Mapping[str, str]) -> "ThisVm":
        variables, tpu_env, shape = {name: value for name, value in env.items() if value and is_listed(name)}, {}, None
        with suppress(MetadataError):
            variables = variables_from_metadata(env) | variables
            tpu_env = parse_tpu_env(read_metadata([_TPU_ENV], env).get(_TPU_ENV, ""))
        with suppress(InputError):
            shape = resolve_slice(variables.get("TPU_ACCELERATOR_TYPE", ""))
            shape = shape.as_seen(variables.get("TPU_TOPOLOGY"), chips)
        name, peers = tpu_env.get("NODE_ID") or variables.get("TPU_NAME"), variables.get("TPU_WORKER_HOSTNAMES", "")
        if "KUBERNETES_SERVICE_HOST" in env:
            remedy = f"Apply what `tpu-ray manifest {shape.name if shape else 'SLICE'} --image IMAGE` prints."
        elif name and tpu_env.get("ZONE"):
            remedy = f"Run `{shlex.join(['tpu-ray', 'up', name, '--zone', tpu_env['ZONE']])}`, here or on your laptop."
        elif hosts := parse_hostnames(peers):
            remedy = f"Run `tpu-ray up --hosts {','.join(hosts)}`."
        else:
            remedy = "Run `tpu-ray up NAME --zone ZONE`, or `tpu-ray up --hosts a,b,c,d`."
        slices = tpu_env.get("MEGASCALE_NUM_SLICES", "")
        return cls(shape, variables, remedy, int(slices) if slices.isdecimal() else 1)

    def why_not(self, wanted: SliceShape, num_slices: int) -> Diagnosis | None:
        """None if a Ray on this machine alone is all that it takes."""
        or_emulate = f"To leave the chips alone, use `{setting('tpu_ray.emulate()')}`."
        fix = f"{self.remedy} {or_emulate}"
        if self.shape is None:
            summary = "this machine has TPU chips and no Ray, and neither variables nor metadata name its slice"
        elif self.shape.hosts > 1:
            worker = self.variables.get("TPU_WORKER_ID", "?")
            summary = f"this is worker {worker} of {self.shape.hosts} in a {self.shape.name}, and no Ray runs on it"
        elif wanted.name == self.shape.name and 1 < num_slices <= self.slices:
            summary = f"this machine is one of {self.slices} slices, and no Ray runs on it"
        elif (wanted.name, num_slices) != (self.shape.name, 1):
            asked = f"{num_slices} x " * (num_slices > 1) + wanted.name
            summary, fix = (
                f"this machine is a {self.shape.name}, not {asked}",
                f"Ask for {self.shape.name}. {or_emulate}",
            )
        else:
            return None
        return Diagnosis(Cause.HOST_MISSING, summary, fix)


@contextmanager
def single_host_ray(shape: SliceShape, variables: Mapping[str, str], dashboard: bool) -> Iterator[Path]:
    """Starts Ray on loopback and connects to it. Gives the token's file."""
    with ExitStack() as undo:
        folder, address = undo.enter_context(new_cluster())
        head, host = LocalNode(folder, "head"), LocalNode(folder, "host0")
        head.boot_head(address, dashboard, num_cpus=0)
        undo.callback(head.kill)
        # With all four, Ray has no need of the metadata server, for which it has no time-out.
        identity = {
            "TPU_NAME": variables.get("TPU_NAME", "this-machine"),
            "TPU_WORKER_ID": "0",
            "TPU_ACCELERATOR_TYPE": shape.accelerator_type,
            "TPU_TOPOLOGY": shape.topology_name,
        }
        # Unlike an emulated host, this one keeps the user's home and TPU variables.
        own = {name: value for name, value in os.environ.items() if name not in ("JAX_PLATFORMS", "PYTHONPATH")}
        own.setdefault("RAY_worker_niceness", "0")
        host.boot(
            own | identity, head=False, gcs_address=address, num_cpus=os.cpu_count(), resources={"TPU": shape.chips}
        )
        undo.callback(host.kill)
        head.start_ray()
        host.start_ray()
        undo.enter_context(connected(address))
        yield folder / "token"
