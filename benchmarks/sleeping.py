"""A workload whose step sleeps inside XLA. As on a TPU, the host is free while the step runs."""

import ctypes
import subprocess
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from tpu_ray import Rows

_WIDTH = 32


def build_library(folder: Path) -> Path:
    source, library = Path(__file__).with_name("sleep.cc"), folder / "sleep.so"
    options = ["-std=c++17", "-O1", "-shared", "-fPIC", "-isystem", jax.ffi.include_dir()]
    subprocess.run(["c++", *options, source, "-o", library], check=True)
    return library


class Sleeping:
    def __init__(self, step_ms: float, library: str, corpus: object = None) -> None:
        """A corpus is only there to be prepared and shipped."""
        self._step_ms = np.float64(step_ms)
        jax.ffi.register_ffi_target("sleep", jax.ffi.pycapsule(ctypes.CDLL(library).Sleep), platform="cpu")

    def init(self, seed: int) -> Any:
        return jax.random.normal(jax.random.key(seed), (_WIDTH, _WIDTH))

    def batch(self, rows: Rows) -> np.ndarray:
        return np.random.default_rng(rows.step).random((rows.batch_size, _WIDTH), np.float32)[list(rows.indices)]

    def step(self, weights: Any, batch: Any) -> tuple[Any, dict[str, Any]]:
        sleep = jax.ffi.ffi_call(
            "sleep", jax.ShapeDtypeStruct(weights.shape, weights.dtype), input_output_aliases={0: 0}
        )
        weights = 0.9999 * sleep(weights, ms=self._step_ms)
        return weights, {"loss": jnp.mean(weights**2)}
