"""Llama, Mistral, Qwen2 and Qwen3 as our transformer: their configs, and their weights' names. Imports no framework."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from pipelines.data.pretrained import CONFIG, Pretrained
from pipelines.workloads.transformer_config import TransformerConfig
from tpu_ray.core import InputError
from tpu_ray.frameworks.stored import Box, StoredArray, StoredArrays, safetensors_arrays

INDEX, SINGLE_FILE = "model.safetensors.index.json", "model.safetensors"

_ATTENTION, _MLP = ("q_proj", "k_proj", "v_proj", "o_proj"), ("gate_proj", "up_proj", "down_proj")
_SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "intermediate_size", "vocab_size")
_QWEN = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
# What transformers takes where a config is silent.
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN,
    "qwen3": {**_QWEN, "head_dim": 128},
}
_OUTER = {"embedding": "model.embed_tokens", "output": "lm_head", "final_norm/scale": "model.norm"}
_IN_A_LAYER = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{name: f"self_attn.{name}" for name in (*_ATTENTION, "q_norm", "k_norm")},
    **{name: f"mlp.{name}" for name in _MLP},
}


class OtherArchitecture(InputError):
    """A model that our transformer does not compute."""


def transformer_config(model: Pretrained) -> TransformerConfig:
    stored = model.settings(CONFIG)
    if problem := _what_is_foreign(stored):
        raise OtherArchitecture(f"{model.name} {problem}.")
    kind = stored["model_type"]
    config = _DEFAULTS[kind] | stored
    try:
        if wrong := [key for key in _SIZES if type(config[key]) is not int or config[key] < 1]:
            raise TypeError(f"{wrong[0]} is {config[wrong[0]]!r}")
        heads = config["num_attention_heads"]
        head_width = config.get("head_dim") or config["hidden_size"] // heads
        frequencies, rotary_scale = _rotary(config, head_width)
        biases: tuple[str, ...] = _ATTENTION[:3] * (kind == "qwen2")
        biases += _ATTENTION * (kind in ("llama", "qwen3") and bool(config.get("attention_bias")))
        biases += _MLP * (kind == "llama" and bool(config.get("mlp_bias")))
        return TransformerConfig(
            num_layers=config["num_hidden_layers"],
            width=config["hidden_size"],
            num_heads=heads,
            num_kv_heads=config.get("num_key_value_heads") or heads,
            head_width=head_width,
            mlp_width=config["intermediate_size"],
            vocab_size=config["vocab_size"],
            tie_embeddings=bool(config.get("tie_word_embeddings")),
            frequencies=tuple(frequencies.tolist()),
            rotary_scale=rotary_scale,
            norm_epsilon=config.get("rms_norm_eps", 1e-6),
            norms_heads=kind == "qwen3",
            biases=biases,
            windows=_windows(config),
        )
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise InputError(f"The {CONFIG} of {model.name} lacks a value, or has a wrong one: {error!r}") from None


def stored_name(path: str, layer: int | None = None) -> str:
    """Hugging Face's name for one of `TransformerConfig.shapes`. It stores a matrix as [outputs, inputs]."""
    if path in _OUTER:
        return f"{_OUTER[path]}.weight"
    _, module, leaf = path.split("/")
    return f"model.layers.{layer}.{_IN_A_LAYER[module]}.{'bias' if leaf == 'bias' else 'weight'}"


def stored_weights(model: Pretrained, config: TransformerConfig) -> StoredArrays:
    """The model's files as if they held `config.shapes`. Only their headers are read here."""
    files = sorted(set(model.settings(INDEX).get("weight_map", {}).values()))
    if SINGLE_FILE in model.files or not files:
        files = [SINGLE_FILE] if SINGLE_FILE in model.files else [own for own in model.files if own.endswith("tensors")]
    if missing := [file for file in files if file not in model.files]:
        raise InputError(f"The model {model.name} lacks {missing[0]}, which its {INDEX} lists.")
    found, arrays = StoredArrays(model.name, safetensors_arrays([f"{model.folder}/{file}" for file in files])), {}
    for path, shape in config.shapes.items():
        if path in _OUTER:
            arrays[path] = found.find(shape, stored_name(path))
        else:
            layers = [found.find(shape[:0:-1], stored_name(path, layer)) for layer in range(shape[0])]
            arrays[path] = StoredArray(shape, partial(_read_layers, layers))
    return StoredArrays(model.name, arrays)


def _read_layers(layers: list[StoredArray], boxes: Sequence[Box]) -> list[np.ndarray]:
    parts: list[list[np.ndarray]] = [[] for _ in boxes]
    for index, layer in enumerate(layers):
        wanted = [at for at, box in enumerate(boxes) if index in range(*box[0])]
        for at, part in zip(wanted, layer.read([boxes[at][:0:-1] for at in wanted]), strict=True):
            parts[at].append(part.T)
    return [np.stack(own) for own in parts]


def _rope(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 wrote rope_scaling and rope_theta, and 5 writes rope_parameters."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    outside = {"rope_theta": config.get("rope_theta", 1e4), "rope_type": given.get("type", "default")}
    return {**outside, "original_max_position_embeddings": config.get("max_position_embeddings"), **given}


def _what_is_foreign(config: dict[str, Any]) -> str | None:
    named = (config.get("architectures") or [config.get("model_type")])[0]
    if config.get("model_type") not in _DEFAULTS or not str(named).endswith(("ForCausalLM", *_DEFAULTS)):
        return f"is a {named}, and not a Llama, Mistral, Qwen2 or Qwen3 language model"
    if config.get("quantization_config"):
        return "is quantized"
    if config.get("hidden_act", "silu") not in ("silu", "swish"):
        return f"has the activation {config['hidden_act']}, and not silu"
    if (rope := _rope(config))["rope_type"] not in ("default", "dynamic", "linear", "llama3", "yarn"):
        return f"has rotary scaling of the type {rope['rope_type']}"
    if (config | rope).get("partial_rotary_factor") not in (None, 1):
        return "rotates only a part of each head"
    return None


def _rotary(config: dict[str, Any], head_width: int) -> tuple[np.ndarray, float]:
    """`dynamic` changes nothing within the model's context, and we go no further."""
    rope = _rope(config)
    kind, base, trained_length = rope["rope_type"], rope["rope_theta"], rope["original_max_position_embeddings"]
    # In float32, whose rounding the model has learnt with.
    plain = 1 / np.float32(base) ** (np.arange(0, head_width, 2, dtype=np.float32) / head_width)
    if kind in ("default", "dynamic"):
        return plain, 1.0
    factor, scale = rope["factor"] or config["max_position_embeddings"] / trained_length, 1.0
    # Each pair of features is slowed down by the factor, or kept, or lies between.
    if kind == "linear":
        kept = np.zeros_like(plain)
    elif kind == "llama3":
        turns, low, high = trained_length * plain / (2 * math.pi), rope["low_freq_factor"], rope["high_freq_factor"]
        kept = np.clip((turns - low) / max(high - low, 1e-9), 0, 1)
    else:
        first, last = (
            head_width / 2 * math.log(trained_length / (2 * math.pi * turns), base)
            for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
        )
        if rope.get("truncate", True):
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_width - 1)
        kept = 1 - np.clip((np.arange(len(plain)) - first) / (last - first or 1e-3), 0, 1)
        scale = rope.get("attention_factor") or _yarn_scale(factor, rope.get("mscale"), rope.get("mscale_all_dim"))
    return plain * (kept + (1 - kept) / factor), scale


def _yarn_scale(factor: float, above: float | None, below: float | None) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    return (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth


def _windows(config: dict[str, Any]) -> tuple[int | None, ...]:
    kind, layers = config["model_type"], range(config["num_hidden_layers"])
    is_on = kind == "mistral" or (kind != "llama" and config.get("use_sliding_window"))
    if not (window := is_on and config.get("sliding_window")):
        return ()
    if types := config.get("layer_types"):
        return tuple(window if own == "sliding_attention" else None for own in types)
    return tuple(window if kind == "mistral" or layer >= config["max_window_layers"] else None for layer in layers)
