"""Reads the weights of jax_lm or torch_lm, which are one architecture, as the transformer that serves them."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from pathlib import Path

import numpy as np

from pipelines.data.tokenizer import ByteTokenizer
from pipelines.serving.stored import WEIGHTS, Manifest
from pipelines.workloads.transformer_config import TransformerConfig, rotary_frequencies
from tpu_ray.frameworks.stored import Box, StoredArray, StoredArrays, as_index

# By torch_lm's names: jax_lm's, and the paths of what each holds side by side.
_OUTER = {"embedding": "embedding", "output": "output", "final_scale": "final_norm/scale"}
_PER_LAYER = {
    "attention_scale": ("attention_norm/scale", ["attention_norm/scale"]),
    "qkv": ("qkv/kernel", ["q_proj/kernel", "k_proj/kernel", "v_proj/kernel"]),
    "attention_out": ("attention_out/kernel", ["o_proj/kernel"]),
    "mlp_scale": ("mlp_norm/scale", ["mlp_norm/scale"]),
    "gate_up": ("gate_up/kernel", ["gate_proj/kernel", "up_proj/kernel"]),
    "mlp_out": ("mlp_out/kernel", ["down_proj/kernel"]),
}


def reference_weights(folder: Path, manifest: Manifest) -> tuple[TransformerConfig, StoredArrays]:
    """One stored array is in memory at a time. Rows of a table past the bytes are padding, and are left out."""
    stated, read = manifest.architecture, lru_cache(1)(partial(_read, folder, manifest))
    assert stated
    with np.load(folder / WEIGHTS, allow_pickle=False) as stored:
        is_tied = not {"model/output", "params/output"} & set(stored.files)
    _, mlp_width, width = read("mlp_out").shape
    config = TransformerConfig(
        num_layers=stated.num_layers,
        width=width,
        num_heads=stated.num_heads,
        num_kv_heads=stated.num_kv_heads,
        head_width=width // stated.num_heads,
        mlp_width=mlp_width,
        vocab_size=ByteTokenizer.vocab_size,
        tie_embeddings=is_tied,
        frequencies=rotary_frequencies(stated.rope_base, width // stated.num_heads),
        embedding_scale=width**0.5,
        compute_dtype=stated.compute_dtype,
    )
    shapes = config.shapes
    arrays = {
        path: StoredArray(shapes[path], partial(_part, read, own, 0)) for own, path in _OUTER.items() if path in shapes
    }
    for name, (_, parts) in _PER_LAYER.items():
        first = 0
        for path in (f"layers/{part}" for part in parts):
            arrays[path] = StoredArray(shapes[path], partial(_part, read, name, first))
            first += shapes[path][-1]
    return config, StoredArrays(str(folder / WEIGHTS), arrays)


def _part(read: Callable[[str], np.ndarray], name: str, first: int, boxes: Sequence[Box]) -> list[np.ndarray]:
    return [np.array(read(name)[..., first:][as_index(box)]) for box in boxes]


def _read(folder: Path, manifest: Manifest, name: str) -> np.ndarray:
    """The layers' arrays are stacked, with matrices as [layer, in, out]."""
    assert manifest.architecture
    layers, is_torch = range(manifest.architecture.num_layers), manifest.kind == "torch_lm"
    with np.load(folder / WEIGHTS, allow_pickle=False) as stored:
        if name in _OUTER:
            return np.asarray(stored[f"model/{name}" if is_torch else f"params/{_OUTER[name]}"])
        if is_torch:
            return np.stack([stored[f"model/layers.{index}.{name}"].T for index in layers])
        if (stacked := f"params/layers/{_PER_LAYER[name][0]}") in stored:
            return np.asarray(stored[stacked])
        return np.stack([stored[f"params/layer_{index}/{_PER_LAYER[name][0]}"] for index in layers])
