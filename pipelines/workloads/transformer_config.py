"""All that varies among the transformers that run in JAX here. Imports no framework."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np

from tpu_ray.core import InputError

# A layer's activations: the outputs of attention's four matrices, of attention itself, and of the MLP's first two.
PROJECTED, ATTENDED, HIDDEN = "projected", "attended", "hidden"
REMAT_POLICIES: dict[str, tuple[str, ...] | None] = {
    "full": (),
    "save_attention": (PROJECTED, ATTENDED),
    "minimal": (PROJECTED, ATTENDED, HIDDEN),
    "none": None,
}
"""What each keeps for the backward pass, beside a layer's input. The rest is computed again."""


@dataclass(frozen=True)
class TransformerConfig:
    """The reference model, or a Hugging Face model of the same family."""

    num_layers: int
    width: int
    num_heads: int
    num_kv_heads: int
    head_width: int
    mlp_width: int
    vocab_size: int
    tie_embeddings: bool
    frequencies: tuple[float, ...]
    """Of the rotary embedding, in radians a position, for each pair of a head's features."""
    rotary_scale: float = 1.0
    embedding_scale: float = 1.0
    norm_epsilon: float = 1e-6
    norms_heads: bool = False
    """Queries and keys are normalized, each head by itself."""
    biases: tuple[str, ...] = ()
    """The projections that have one."""
    windows: tuple[int | None, ...] = ()
    """For each layer, how many tokens a token sees, itself included. None, or no entries at all, is no limit."""
    is_fused: bool = False
    """Projections of the same input are stored as one matrix."""

    # How it is computed. lm_config.py explains these.
    compute_dtype: str = "float32"
    remat: str = "none"
    scan_layers: bool = True
    attention_block: int = 512
    loss_block: int = 512
    lora_scale: float = 1.0

    @property
    def output_table(self) -> str:
        return "embedding" if self.tie_embeddings else "output"

    @property
    def projections(self) -> dict[str, tuple[int, int]]:
        """The inputs and outputs of each of a layer's matrices, unless they are fused."""
        queries, keys = self.num_heads * self.head_width, self.num_kv_heads * self.head_width
        return {
            "q_proj": (self.width, queries),
            "k_proj": (self.width, keys),
            "v_proj": (self.width, keys),
            "o_proj": (queries, self.width),
            "gate_proj": (self.width, self.mlp_width),
            "up_proj": (self.width, self.mlp_width),
            "down_proj": (self.mlp_width, self.width),
        }

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of each weight by its path, for layers that are stacked and not fused."""
        table, layers = (self.vocab_size, self.width), self.num_layers
        norms = {"attention_norm": self.width, "mlp_norm": self.width}
        norms |= {"q_norm": self.head_width, "k_norm": self.head_width} if self.norms_heads else {}
        return {
            "embedding": table,
            **{f"layers/{name}/scale": (layers, width) for name, width in norms.items()},
            **{f"layers/{name}/kernel": (layers, *shape) for name, shape in self.projections.items()},
            **{f"layers/{name}/bias": (layers, self.projections[name][1]) for name in self.biases},
            "final_norm/scale": (self.width,),
            **({} if self.tie_embeddings else {"output": table}),
        }

    def is_split(self, projection: str, parts: int) -> bool:
        """Whether a tensor axis of this size splits it. A head is never cut, and nor is a group that shares keys."""
        if projection in ("q_proj", "o_proj"):
            return self.num_heads % parts == 0 and 0 in (self.num_kv_heads % parts, parts % self.num_kv_heads)
        return (self.num_kv_heads if projection in ("k_proj", "v_proj") else self.mlp_width) % parts == 0

    def kv_heads_over(self, parts: int) -> int:
        """With more devices than heads of keys, each device gets a copy of the one that its queries need."""
        return max(self.num_kv_heads, parts) if self.is_split("q_proj", parts) else self.num_kv_heads

    def spec(self, path: str, fsdp: int, tensor: int) -> tuple[str | None, ...]:
        """For one of `shapes`. The first matrix of each block is split by its outputs, and the second by its inputs."""
        across = "fsdp" if fsdp > 1 and self.width % fsdp == 0 else None
        if path in ("embedding", "output"):
            return ("tensor" if self.vocab_size % tensor == 0 else None, across)
        if not path.endswith("/kernel"):
            return ()
        name = path.split("/")[1]
        along = "tensor" if self.is_split(name, tensor) else None
        return (None, along, across) if name in ("o_proj", "down_proj") else (None, across, along)

    def model_flops(self, seen: Any, lora_rank: int = 0) -> Any:
        """Of the matrix products that a forward and a backward pass need. What is computed again does not count.

        `seen` is an array of floats: for each token, how many it sees if there is no window, and 0 for padding.
        """
        shapes = self.projections.values()
        weights = self.num_layers * sum(inputs * outputs for inputs, outputs in shapes) + self.vocab_size * self.width
        adapter = self.num_layers * lora_rank * sum(map(sum, shapes))
        # A frozen matrix has no gradient of its own, which is one of the three products.
        per_token = float(4 * weights + 6 * adapter if lora_rank else 6 * weights)
        windows = Counter(self.windows or (None,) * self.num_layers)
        pairs = sum(layers * seen.clip(0, window).sum() for window, layers in windows.items())
        return per_token * (seen > 0).sum() + 12 * self.num_heads * self.head_width * pairs


def remat_policy(key: str, value: object) -> str:
    """The name of the policy that a setting asks for."""
    name = ("full" if value else "none") if value in (None, 0, 1) else value
    if not isinstance(name, str) or name not in REMAT_POLICIES:
        raise InputError(f"{key} must be one of {', '.join(REMAT_POLICIES)}, true or false, but is {value!r}.")
    return name


def rotary_frequencies(base: float, head_width: int) -> tuple[float, ...]:
    half = head_width // 2
    return tuple((base ** (-np.arange(half) / half)).tolist())
