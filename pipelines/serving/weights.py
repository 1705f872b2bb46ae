"""Reads the weights of jax_lm or torch_lm, which are one architecture, into one layout."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from pipelines.serving.stored import WEIGHTS, Manifest

# Ours, which are also torch_lm's, and jax_lm's.
_OUTER = {"embedding": "embedding", "output": "output", "final_scale": "final_norm/scale"}
PER_LAYER = {
    "attention_scale": "attention_norm/scale",
    "qkv": "qkv/kernel",
    "attention_out": "attention_out/kernel",
    "mlp_scale": "mlp_norm/scale",
    "gate_up": "gate_up/kernel",
    "mlp_out": "mlp_out/kernel",
}


def read_weights(folder: Path, manifest: Manifest) -> Iterator[tuple[str, np.ndarray]]:
    """One array at a time. The layers' are stacked, with matrices as [layer, in, out]. Tied models lack `output`."""
    assert manifest.architecture
    layers, is_torch = range(manifest.architecture.num_layers), manifest.kind == "torch_lm"
    with np.load(folder / WEIGHTS, allow_pickle=False) as stored:
        for name, in_jax in _OUTER.items():
            key = f"model/{name}" if is_torch else f"params/{in_jax}"
            if name != "output" or key in stored:
                yield name, stored[key]
        for name, in_jax in PER_LAYER.items():
            if is_torch:
                yield name, np.stack([stored[f"model/layers.{index}.{name}"].T for index in layers])
            elif f"params/layers/{in_jax}" in stored:
                yield name, stored[f"params/layers/{in_jax}"]
            else:
                yield name, np.stack([stored[f"params/layer_{index}/{in_jax}"] for index in layers])
