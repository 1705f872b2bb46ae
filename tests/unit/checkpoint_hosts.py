"""What the checkpoint tests run inside their JAX processes."""

import hashlib
import os
import resource
import shutil
import signal
import threading
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import psutil
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from orbax.checkpoint._src.path import gcs_utils

from tests.waiting import wait_until
from tpu_ray.frameworks.jax.checkpoint import JaxCheckpointer

_compiles = []


def join(port, count, index, devices):
    jax.config.update("jax_num_cpu_devices", devices)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, count, index, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: _compiles.append(event) if event.endswith("backend_compile_duration") else None
    )


def storage_drivers(*buckets):
    return [gcs_utils.get_kvstore_for_gcs(f"gs://{bucket}/state")["driver"] for bucket in buckets]


def _init(seed):
    weights = {
        "dense": jnp.sin(jnp.arange(288.0) + seed).reshape(12, 24),
        "half": jnp.cos(jnp.arange(288.0) + seed).reshape(24, 12).astype(jnp.bfloat16),
        "none": jnp.zeros((0, 12)),
    }
    optimizer = optax.chain(optax.clip(1.0), optax.adamw(0.1))
    return {
        "weights": weights,
        "optimizer": optimizer.update(weights, optimizer.init(weights), weights)[1],
        "module": nnx.state(nnx.List([nnx.Param(weights["dense"]), nnx.Rngs(jax.random.key(seed))])),
        "keys": (jax.random.key(seed, impl="rbg"), jax.random.split(jax.random.key(seed), 12)),
        "odd": [None, (), jnp.array([True, False]), jnp.array([jnp.nan, -0.0]), jnp.zeros(12, jnp.int8)],
        "a.b/c": seed + 1,
        "a": {"b/c": seed + 2},
    }


def _sharding(*spec):
    return NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec(*spec))


def _shapes(axis):
    def place(leaf):
        splits = leaf.ndim and leaf.shape[axis] % 12 == 0
        sharding = _sharding(*[None] * (axis % leaf.ndim), "data") if splits else _sharding()
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    return jax.tree.map(place, jax.eval_shape(_init, 0))


def _state(seed):
    return jax.jit(_init, out_shardings=jax.tree.map(lambda leaf: leaf.sharding, _shapes(0)))(seed)


def _fingerprint(state):
    def digest(leaf):
        data = jax.random.key_data(leaf) if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf
        whole = multihost_utils.process_allgather(data, tiled=True) if data.size else np.zeros(0)
        return f"{leaf.dtype}{leaf.shape}{hashlib.sha256(whole.tobytes()).hexdigest()}"

    return {jax.tree_util.keystr(path): digest(leaf) for path, leaf in jax.tree.leaves_with_path(state)}


def _big_state(seed=0):
    """50 MiB in arrays of many sizes, which is what fragments a heap."""
    shapes = [(1024, 256 * (1 + number % 4)) for number in range(20)]
    return [jax.make_array_from_callback(shape, _sharding("data"), partial(_filled, shape, seed)) for shape in shapes]


def _filled(shape, seed, index):
    return np.full(shape, seed + 1, np.float32)[index]


def save(location, seed):
    """The state's fingerprint, and how many programs saving compiled."""
    files, state = JaxCheckpointer(), _state(seed)
    before = len(_compiles)
    files.start_save(location, state)
    files.wait()
    compiles = len(_compiles) - before
    assert before, "the listener missed the compile of the state itself"
    assert not files.saving()
    return _fingerprint(state), compiles


def restore(location, axis):
    shapes = _shapes(axis)
    before = len(_compiles)
    state = JaxCheckpointer().restore(location, shapes)
    compiles = len(_compiles) - before
    assert jax.tree.structure(state) == jax.tree.structure(shapes)
    for leaf, shape in zip(jax.tree.leaves(state), jax.tree.leaves(shapes), strict=True):
        assert leaf.sharding.is_equivalent_to(shape.sharding, shape.ndim)
    return _fingerprint(state), compiles


def restore_as(location, shapes):
    structs = {name: jax.ShapeDtypeStruct(*shape, sharding=_sharding()) for name, shape in shapes.items()}
    return {name: leaf.tolist() for name, leaf in JaxCheckpointer().restore(location, structs).items()}


def save_plain(location, state):
    files = JaxCheckpointer()
    files.start_save(location, state)
    files.wait()


def save_while_donating(location):
    """The distinct values restored from a state of ones that was overwritten during its save."""
    files, state = JaxCheckpointer(), _big_state()
    shapes = [jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding) for leaf in state]
    step = jax.jit(lambda state: [leaf + 1 for leaf in state], donate_argnums=0).lower(shapes).compile()
    files.start_save(location, state)
    for _ in range(3):
        state = jax.block_until_ready(step(state))
    wait_until(lambda: not files.saving())
    files.wait()
    shards = [shard.data for leaf in files.restore(location, shapes) for shard in leaf.addressable_shards]
    return {float(extreme(np.asarray(shard))) for shard in shards for extreme in (np.min, np.max)}


def save_with_no_room(location, full_process):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if jax.process_index() == full_process:
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        save_plain(location, _big_state())
    except Exception as error:
        return error
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    return None


def save_alone(location, process):
    if jax.process_index() == process:
        JaxCheckpointer(timeout_s=0.1).start_save(location, {"count": 1})


def die_while_saving(location):
    JaxCheckpointer().start_save(location, _big_state())
    os.kill(os.getpid(), signal.SIGKILL)


def usage_after_each_save(folder, saves):
    """Resident bytes, open files and Python threads."""
    process, usage = psutil.Process(), []
    for number in range(saves):
        save_plain(f"{folder}/{number}", _big_state(number))
        usage.append((process.memory_info().rss, process.num_fds(), threading.active_count()))
        if jax.process_index() == 0:
            shutil.rmtree(f"{folder}/{number}")
    return usage
