"""The trials' parts that run in a runtime."""

import os
import signal
import time
from importlib.util import find_spec
from typing import Any

import numpy as np

from tpu_ray.assumptions.seen import RuntimeFacts, Trained
from tpu_ray.frameworks.batches import load_batch
from tpu_ray.frameworks.torch_xla.libtpu_metrics import read_hbm
from tpu_ray.runtime.context import current_host, sum_of_ranks, this_runtime
from tpu_ray.slices.layout import Layout
from tpu_ray.workload import Rows

_WIDTH = 128
_STEPS = 3
_HEAD_START_S = 1


def describe() -> RuntimeFacts:
    index = current_host().process_index
    if this_runtime().config.framework == "jax":
        import jax

        own = jax.local_devices()
        slices = [device.slice_index for device in own if hasattr(device, "slice_index")]
        return RuntimeFacts(os.getpid(), index, [device.id for device in own], jax.device_count(), slices)
    import torch_xla.runtime as xr

    from tpu_ray.frameworks.torch_xla.mesh import local_ordinals

    return RuntimeFacts(os.getpid(), index, local_ordinals(), xr.global_runtime_device_count(), [])


def read_metrics() -> list[tuple[int | None, int | None]] | None:
    return read_hbm(this_runtime().config.shape.devices_per_host) if find_spec("tpu_info") else None


class _Regression:
    """Its gradient is a sum of floats over all devices, which is where their bits could part."""

    def init(self, seed: int) -> Any:
        import jax

        return {"weights": jax.random.normal(jax.random.key(seed), (_WIDTH, _WIDTH))}

    def batch(self, rows: Rows) -> Any:
        return np.stack([rng.standard_normal(_WIDTH, np.float32) for rng in rows.rngs()])

    def step(self, state: Any, batch: Any) -> tuple[Any, dict[str, Any]]:
        import jax

        loss, slope = jax.value_and_grad(lambda weights: ((batch @ weights - batch) ** 2).mean())(state["weights"])
        return {"weights": state["weights"] - slope}, {"loss": loss}


def train(compiled: bytes | None) -> tuple[Trained, bytes | None]:
    """A few steps on the engine that training uses. Without `compiled` it compiles, and host 0 gives the result."""
    runtime, workload = this_runtime(), _Regression()
    assert runtime.framework is not None
    batch_size = runtime.config.num_hosts * runtime.config.shape.devices_per_host
    engine = runtime.framework.engine(
        workload, seed=0, batch_size=batch_size, layout=Layout.of(None, False, batch_size)
    )
    batches = [load_batch(workload, Rows(0, step, "train", batch_size, engine.rows)) for step in range(_STEPS)]
    if compiled:
        engine.import_compiled(compiled)
    else:
        engine.program("step", batches[0])
        engine.compile("step", batches[0])
    engine.initialize()
    losses = [engine.dispatch("step", batch)()["loss"] for batch in batches]
    exports = not compiled and runtime.config.rank == 0
    return Trained(losses[-1], engine.checksums()), engine.export_compiled() if exports else None


def die_or_wait(victim: int) -> None:
    if current_host().rank == victim:
        time.sleep(_HEAD_START_S)  # The others are then inside the collective.
        os.kill(os.getpid(), signal.SIGKILL)
    sum_of_ranks()
