"""A small workload with random state, which goes wrong in the way that `quirk`, or the variable QUIRK, names."""

import errno
import multiprocessing
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

import tpu_ray
from tpu_ray.runtime.context import this_runtime
from tpu_ray.training.loader import BatchLoader


def _on(rank):
    return tpu_ray.current_host().rank == rank


def _wait_until_needed(step):
    """Batches are loaded ahead, and these quirks are to show at their own step."""
    progress = this_runtime().progress
    while (
        threading.current_thread() is not threading.main_thread() and progress._fields.get("dispatched", 0) < step - 1
    ):
        time.sleep(0.002)


def _main_thread_awaits_a_batch():
    stack = traceback.walk_stack(sys._current_frames()[threading.main_thread().ident])
    return any(frame.f_code is BatchLoader.peek.__code__ for frame, _ in stack)


def _say_if_compiling(event, seconds, **details):
    if event.endswith("backend_compile_duration"):
        print("compiled", details, "in", os.getpid())


def _own_rows_only(function):
    """As in a hand-written step that forgets its pmean."""
    return jax.shard_map(function, in_specs=PartitionSpec("data"), out_specs=PartitionSpec(), check_vma=False)


class Quirky:
    def __init__(self, learning_rate, quirk="", outage=None):
        self.quirk = quirk or os.environ.get("QUIRK", "")
        self.outage, self.kept = outage, []
        self.rate = learning_rate * (2 if "other_rate" in self.quirk and _on(1) else 1)
        jax.monitoring.register_event_duration_secs_listener(_say_if_compiling)
        if (marker := os.environ.get("DIE_IF_EXISTS")) and _on(1) and os.path.exists(marker):
            Path(marker).unlink()
            os.abort()
        if os.environ.get("EVALUATES"):  # An evaluation pauses the steps.
            self.evaluate = lambda state, batch: {"loss": jnp.zeros(())}

        if "pool" in self.quirk:
            with multiprocessing.get_context("fork").Pool(2) as pool:
                pool.apply_async(time.sleep, [999])
                pool.apply(int)

    def init(self, seed):
        key = jax.random.key(seed)
        return {
            **({"best": jnp.inf} if "nan_update" in self.quirk else {}),
            "params": {"w": jax.random.normal(key, (64, 32)) / 8, "b": jnp.zeros(32, jnp.bfloat16)},
            "key": key,
            "n": 0,
        }

    def batch(self, rows):
        assert "ray" not in sys.modules, "The runtime's Python need not have Ray, and importing it delays each restart."
        is_timed = any(name in self.quirk for name in ("slow_host", "stop", "leak"))
        if rows.split == "train" and (is_timed or os.environ.get("GATE_STEP") == str(rows.step)):
            _wait_until_needed(rows.step)
        if "slow_host" in self.quirk and _on(1):
            time.sleep(0.15)
        if "spin" in self.quirk and _on(1) and rows.step == 6:
            sum(range(10**15))
        if "stop" in self.quirk and _on(1) and rows.step == 6:
            os.kill(os.getpid(), signal.SIGSTOP)
        while (
            (gate := os.environ.get("GATE")) and rows.step == int(os.environ["GATE_STEP"]) and not os.path.exists(gate)
        ):
            if _main_thread_awaits_a_batch():  # Only then has the driver asked for this step.
                Path(f"{gate}.reached").touch()
            time.sleep(0.02)
        if "leak" in self.quirk and _on(0):
            self.kept.append(jax.device_put(np.ones(2**25, np.uint8), jax.local_devices()[0]))
        if self.outage and _on(1) and rows.step == 5 and os.path.exists(self.outage):
            os.remove(self.outage)
            raise OSError(errno.EIO, os.strerror(errno.EIO), "shard-7.bin")
        length = 4
        if ("own_shape" in self.quirk and _on(1) and rows.step == 5) or (
            "buckets" in self.quirk and rows.step % 3 == 0
        ):
            length = 6
        return np.stack([rng.normal(size=(length, 64)) for rng in rows.rngs()]).astype(np.float32)

    def step(self, state, batch):
        key, dropout = jax.random.split(state["key"])

        def loss_of(params):
            kept = batch * jax.random.bernoulli(dropout, 0.9, batch.shape)
            return jnp.mean((kept @ params["w"] + params["b"] - batch[..., :32]) ** 2)

        loss, grads = jax.value_and_grad(loss_of)(state["params"])
        if "own_loss" in self.quirk:
            loss = _own_rows_only(jnp.mean)(batch)
        if "own_update" in self.quirk:
            grads["b"] = _own_rows_only(lambda rows: rows.mean((0, 1))[:32].astype(jnp.bfloat16))(batch)
            loss = jnp.mean(batch)
        if "nan_update" in self.quirk:
            grads["w"] = grads["w"].at[-1, -1].add(jnp.where(state["n"] == 5, jnp.nan, 0))
        params = jax.tree.map(lambda value, grad: value - self.rate * grad, state["params"], grads)
        metrics = {"loss": loss}
        if "tell_rows" in self.quirk:  # Whole numbers sum exactly on any mesh.
            metrics["rows"] = (batch[:, 0, 0] * 1000).astype(jnp.int32) @ jnp.arange(1, len(batch) + 1)
        return state | {"params": params, "key": key, "n": state["n"] + 1}, metrics
