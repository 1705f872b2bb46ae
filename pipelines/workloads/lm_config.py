"""A language model's size and how it learns. Imports no framework, so that the driver can check it."""

import math
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from typing import Any

import numpy as np

from pipelines.workloads.transformer_config import TransformerConfig, remat_policy, rotary_frequencies
from tpu_ray.core import InputError

_DTYPES = ("float32", "bfloat16")
_COUNTS = (
    "num_layers",
    "width",
    "num_heads",
    "num_kv_heads",
    "mlp_width",
    "seq_len",
    "batch_size",
    "decay_steps",
    "attention_block",
    "loss_block",
)


@dataclass
class ModelConfig:
    """The checked `model` keys, which both reference workloads take."""

    num_layers: int
    width: int
    """Of the residual stream. Each head gets width / num_heads of it."""
    num_heads: int
    num_kv_heads: int
    """Heads of keys and values; each serves num_heads / num_kv_heads heads of queries."""
    mlp_width: int
    seq_len: int
    """Tokens that one row predicts."""
    batch_size: int
    """Rows in the global batch, unless train.batch_size says otherwise."""
    learning_rate: float
    """AdamW's peak rate."""
    warmup_steps: int
    """Steps over which the rate climbs to its peak."""
    decay_steps: int
    """Steps of cosine decay after the warm-up. Not tied to train.steps, so a finished run can be resumed with more."""
    sharding: str = "replicated"
    """replicated or fsdp, unless train.sharding says otherwise."""
    final_rate_fraction: float = 0.1
    """The rate after the decay, as a fraction of the peak."""
    weight_decay: float = 0.1
    """Applies to every weight but the norms' scales."""
    max_grad_norm: float = 1.0
    """Gradients with a larger global norm are scaled down to it."""
    vocab_size: int | None = None
    """Rows of the embedding: at least the corpus's vocabulary. Null takes the corpus's."""
    tie_embeddings: bool = False
    """Whether the output layer reuses the embedding."""
    rope_base: float = 10_000.0
    """The longest wavelength of the rotary position embedding, in tokens over 2 pi."""
    compute_dtype: str = "float32"
    """Of activations and matrix products: float32 or bfloat16. Weights and optimizer state are always float32."""
    remat: bool | str = False
    """What the backward pass computes again: full (or true), save_attention, minimal, or none (or false)."""
    scan_layers: bool = True
    """Compile one layer and loop over it, so that compile time doesn't grow with depth."""
    attention_block: int = 512
    """Queries that attend at a time. Scores take attention_block x seq_len floats for each row and head.
    A TPU's attention kernel has blocks of its own."""
    loss_block: int = 512
    """Positions whose logits exist at a time. They take loss_block x vocab_size floats for each row."""

    def __post_init__(self) -> None:
        for name in _COUNTS:
            self._require(name, _is_count(getattr(self, name), least=1), "a whole number above 0")
        self._require("warmup_steps", _is_count(self.warmup_steps, least=0), "a whole number, 0 or more")
        self._require("vocab_size", self.vocab_size is None or _is_count(self.vocab_size, least=2), "null or above 1")
        for name in ("learning_rate", "max_grad_norm", "rope_base"):
            self._require(name, _is_within(getattr(self, name), 0) and getattr(self, name) > 0, "a number above 0")
        self._require("weight_decay", _is_within(self.weight_decay, 0), "a number, 0 or more")
        self._require("final_rate_fraction", _is_within(self.final_rate_fraction, 0, 1), "between 0 and 1")
        self._require("compute_dtype", self.compute_dtype in _DTYPES, " or ".join(_DTYPES))
        remat_policy("model.remat", self.remat)
        # Rotary embedding turns a head's features in pairs.
        self._require(
            "width", self.width % (2 * self.num_heads) == 0, f"a multiple of 2 x model.num_heads ({2 * self.num_heads})"
        )
        self._require(
            "num_kv_heads", self.num_heads % self.num_kv_heads == 0, f"a divisor of model.num_heads ({self.num_heads})"
        )
        for name in ("attention_block", "loss_block"):
            block = min(getattr(self, name), self.seq_len)
            self._require(name, self.seq_len % block == 0, f"a divisor of model.seq_len ({self.seq_len}), or larger")

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> "ModelConfig":
        # A preset's defaults for other keys.
        values = {key: value for key, value in values.items() if key not in ("_mesh_", "_checkpoint_every_")}
        known = [field.name for field in fields(cls)]
        if unknown := [key for key in values if key not in known]:
            raise InputError(f"There is no key model.{unknown[0]}. The keys are: {', '.join(known)}.")
        if missing := [field.name for field in fields(cls) if field.default is MISSING and field.name not in values]:
            raise InputError(f"The model needs a value for: {', '.join(missing)}.")
        return cls(**values)

    @property
    def head_width(self) -> int:
        return self.width // self.num_heads

    def recomputes_layers(self) -> bool:
        """For torch_lm, which recomputes whole layers or nothing."""
        policy = remat_policy("model.remat", self.remat)
        self._require("remat", policy in ("full", "none"), "full or none with torch_lm")
        return policy == "full"

    def vocab_size_for(self, corpus_vocab_size: int) -> int:
        """Rows of the embedding, for a corpus with that many distinct tokens."""
        vocab_size = self.vocab_size or corpus_vocab_size
        self._require("vocab_size", vocab_size >= corpus_vocab_size, f"at least the corpus's ({corpus_vocab_size})")
        return vocab_size

    def transformer(self, corpus_vocab_size: int) -> TransformerConfig:
        shared = {field.name for field in fields(self)} & {field.name for field in fields(TransformerConfig)}
        same: dict[str, Any] = {name: getattr(self, name) for name in shared - {"vocab_size", "remat"}}
        return TransformerConfig(
            **same,
            vocab_size=self.vocab_size_for(corpus_vocab_size),
            remat=remat_policy("model.remat", self.remat),
            head_width=self.head_width,
            frequencies=rotary_frequencies(self.rope_base, self.head_width),
            embedding_scale=self.width**0.5,
            is_fused=True,
        )

    def row_flops(self, corpus_vocab_size: int) -> float:
        return float(self.transformer(corpus_vocab_size).model_flops(np.arange(self.seq_len) + 1.0))

    def num_weights(self, corpus_vocab_size: int) -> int:
        tables = (1 if self.tie_embeddings else 2) * self.vocab_size_for(corpus_vocab_size)
        attention = 2 * (self.num_heads + self.num_kv_heads) * self.head_width
        return self.width * (tables + self.num_layers * (attention + 3 * self.mlp_width + 2) + 1)

    def _require(self, name: str, holds: bool, wanted: str) -> None:
        if not holds:
            raise InputError(f"model.{name} must be {wanted}, but is {getattr(self, name)!r}.")


def _is_count(value: object, least: int) -> bool:
    return type(value) is int and value >= least


def _is_within(value: object, low: float, high: float = math.inf) -> bool:
    return isinstance(value, int | float) and math.isfinite(value) and low <= value <= high


def check_arguments(model: Mapping[str, Any]) -> None:
    """Runs on the driver, before there is a cluster."""
    ModelConfig.from_dict(model)


def check_torch_arguments(model: Mapping[str, Any]) -> None:
    ModelConfig.from_dict(model).recomputes_layers()
