"""The trials' parts that run in a runtime."""

import hashlib
import os
import runpy
import signal
import tempfile
import threading
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from tpu_ray.assumptions.seen import UNKNOWN_FLAG, Kernel, OnMesh, RuntimeFacts, Trained
from tpu_ray.core.files import Folder
from tpu_ray.frameworks.batches import load_batch
from tpu_ray.frameworks.protocol import Engine, Shard
from tpu_ray.frameworks.torch_xla.libtpu_metrics import read_hbm
from tpu_ray.runtime.context import current_host, sum_of_ranks, this_runtime
from tpu_ray.slices.layout import Layout
from tpu_ray.workload import Rows

_WIDTH = 128
_STEPS = 3
_HEAD_START_S = 1
_POLL_S = 0.05
_SCRATCH_SIDE = 8192
_KERNEL = "def double(given, result):\n    result[...] = 2 * given[...]\n"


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
        return state | {"weights": state["weights"] - slope}, {"loss": loss}


class _Sharded(_Regression):
    """It also has arrays of the kinds that a copy could get wrong."""

    def init(self, seed: int) -> Any:
        import jax

        key, rows = jax.random.key(seed), 8 * this_runtime().config.shape.devices
        return super().init(seed) | {"key": key, "spread": jax.random.normal(key, (rows, _WIDTH), "bfloat16")}

    def partition_specs(self, state: Any) -> Any:
        from jax.sharding import PartitionSpec as Spec

        return {"weights": Spec(None, "tensor"), "key": Spec(), "spread": Spec(("fsdp", "tensor"))}


def _engine(workload: _Regression, compiled: bytes | None = None) -> tuple[Engine, list[Any]]:
    """The one that training uses, ready for these batches."""
    runtime = this_runtime()
    assert runtime.framework is not None
    shape = runtime.config.shape
    batch_size = runtime.config.num_hosts * shape.devices_per_host
    mesh = {"fsdp": -1, "tensor": min(2, shape.devices)} if isinstance(workload, _Sharded) else None
    layout = Layout.of(mesh, False, shape.devices, batch_size // shape.devices)
    engine = runtime.framework.engine(workload, seed=0, batch_size=batch_size, layout=layout)
    batches = [load_batch(workload, Rows(0, step, "train", batch_size, engine.rows)) for step in range(_STEPS)]
    if compiled:
        engine.import_compiled(compiled)
    else:
        engine.program("step", batches[0])
        engine.compile("step", batches[0])
    return engine, batches


def _train(engine: Engine, batches: list[Any]) -> Trained:
    engine.initialize()
    losses = [engine.dispatch("step", batch)()["loss"] for batch in batches]
    return Trained(losses[-1], engine.checksums())


def train(compiled: bytes | None) -> tuple[Trained, bytes | None]:
    """A few steps. Without `compiled` it compiles, and host 0 gives the result."""
    engine, batches = _engine(_Regression(), compiled)
    exports = not compiled and this_runtime().config.rank == 0
    return _train(engine, batches), engine.export_compiled() if exports else None


def sum_on_devices() -> list[str]:
    """Under torch_xla. Gives the types whose checksum differs from the host's. Random bits hold NaNs and denormals."""
    import torch
    import torch_xla
    import torch_xla.distributed.spmd as xs

    from tpu_ray.frameworks.torch_xla.checksums import checksum
    from tpu_ray.frameworks.torch_xla.device_checksums import check_on_devices
    from tpu_ray.frameworks.torch_xla.mesh import SliceMesh
    from tpu_ray.frameworks.torch_xla.state import HostCopy

    mesh, differing = SliceMesh(this_runtime().config.emulated).mesh, []
    bits = torch.from_numpy(np.random.default_rng(0).integers(256, size=(8 * mesh.size(), 4 * _WIDTH), dtype=np.uint8))
    for tensor in (bits.view(torch.float32), bits.view(torch.bfloat16)):
        xs.mark_sharding(placed := tensor.to(torch_xla.device()), mesh, ("data", None))
        if check_on_devices({"": placed})[""][0] != checksum(HostCopy.of_whole(tensor)):
            differing.append(str(tensor.dtype))
    return differing


def train_on_mesh() -> tuple[OnMesh, dict[Shard, bytes]]:
    """Also gives this host's shards, as a snapshot has them."""
    engine, batches = _engine(_Sharded())
    seen = OnMesh(_train(engine, batches), engine.rows)
    return seen, {shard: part.tobytes() for shard, part in engine.copy_shards()[0].items()}


def load_snapshot(shards: dict[Shard, bytes]) -> dict[str, int]:
    engine, _ = _engine(_Sharded())
    if set(engine.shards()) != shards.keys():
        return {}
    engine.load_shards(lambda shard: np.frombuffer(shards[shard], np.uint8), b"")
    return engine.checksums()


def save_and_restore(location: str) -> tuple[dict[str, int], dict[str, int]]:
    engine, batches = _engine(_Sharded())
    saved = _train(engine, batches).checksums
    engine.start_save(location)
    engine.wait_for_save()
    engine.restore(location)
    return saved, engine.checksums()


def write_twice(location: str) -> bool:
    folder = Folder(location)
    for content in (b"first", b"and second"):
        folder.write("files/twice", content)
    return folder.read("files/twice") == content and list(folder.sizes("files").values()) == [len(content)]


def remove_folder(parent: str, name: str) -> None:
    Folder(parent).remove(name)


def read_scratch() -> dict[str, int]:
    import jax

    square = jax.jit(lambda x: (x @ x @ x).sum())
    side = _WIDTH if this_runtime().config.emulated else _SCRATCH_SIDE
    square(jax.numpy.ones((side, side))).block_until_ready()
    return dict(jax.local_devices()[0].memory_stats() or {})


def run_kernel() -> Kernel:
    import jax
    from jax.experimental import pallas

    runtime, values = this_runtime(), np.arange(8 * _WIDTH, dtype=np.float32).reshape(8, _WIDTH)
    (source := runtime.code_folder / "trial_kernel.py").write_text(_KERNEL)
    result = jax.ShapeDtypeStruct(values.shape, values.dtype)
    kernel = pallas.pallas_call(runpy.run_path(str(source))["double"], result, interpret=runtime.config.emulated)
    lowered = jax.jit(kernel).lower(values)
    fingerprint = hashlib.sha256(lowered.as_text().encode()).hexdigest()[:12]
    return Kernel(bool(np.array_equal(lowered.compile()(values), 2 * values)), fingerprint)


def trace_a_sum() -> bool:
    framework = this_runtime().framework
    assert framework is not None
    with tempfile.TemporaryDirectory() as folder:
        with framework.trace(Path(folder)):
            sum_of_ranks()
        return any(b"/device:TPU:" in trace.read_bytes() for trace in Path(folder).rglob("*.xplane.pb"))


def gate_file() -> Path:
    return this_runtime().code_folder / "gate"


def sum_once_let_in(late: int) -> int:
    while current_host().rank == late and not gate_file().exists():
        time.sleep(_POLL_S)
    return sum_of_ranks()


def handles_sigterm() -> bool:
    """As a script does that sets its handler first."""
    received = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: received.set())
    import jax

    jax.devices()
    signal.raise_signal(signal.SIGTERM)
    return received.is_set()


def start_with_unknown_flag() -> int:
    import jax

    variable = "XLA_FLAGS" if this_runtime().config.emulated else "LIBTPU_INIT_ARGS"
    os.environ[variable] = f"{os.environ.get(variable, '')} --{UNKNOWN_FLAG}=1".strip()
    return len(jax.devices())


def die_or_wait(victim: int) -> None:
    if current_host().rank == victim:
        time.sleep(_HEAD_START_S)  # The others are then inside the collective.
        os.kill(os.getpid(), signal.SIGKILL)
    sum_of_ranks()
