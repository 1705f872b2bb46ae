"""A Ray of our own on a single-host TPU. The chips are real; from the emulator come nodes that end with their owner."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tpu_ray.cluster.connection import connected
from tpu_ray.emulator.enrolment import enrolled
from tpu_ray.emulator.machine import Machine
from tpu_ray.slices.shape import SliceShape


@contextmanager
def single_host_ray(shape: SliceShape, variables: Mapping[str, str], dashboard: bool) -> Iterator[Path]:
    """Starts Ray on loopback and connects to it. Gives the token's file."""
    with ExitStack() as undo:
        folder, address = undo.enter_context(enrolled())
        head, host = Machine(folder, "head"), Machine(folder, "host0")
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
        host.boot(
            own | identity, head=False, gcs_address=address, num_cpus=os.cpu_count(), resources={"TPU": shape.chips}
        )
        undo.callback(host.kill)
        head.start_ray()
        host.start_ray()
        undo.enter_context(connected(address))
        yield folder / "token"
