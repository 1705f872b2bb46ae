"""The reference transformer in plain PyTorch: RMSNorm, rotary positions, grouped-query attention and a gated MLP."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from pipelines.workloads.lm_config import ModelConfig

_NORM_EPSILON = 1e-6


def _uniform(rows: int, columns: int, variance: float = 1.0) -> nn.Parameter:
    bound = (3 * variance / columns) ** 0.5
    return nn.Parameter(torch.empty(rows, columns).uniform_(-bound, bound))


def _dense(inputs: Tensor, weight: Tensor) -> Tensor:
    return functional.linear(inputs, weight.to(inputs.dtype))


def _fused(inputs: Tensor, weight: Tensor, widths: list[int]) -> list[Tensor]:
    """Several projections of one input, stored as one matrix."""
    if inputs.device.type == "xla":
        from torch_xla.distributed import spmd

        if (mesh := spmd.get_global_mesh()) and mesh.shape().get("tensor", 1) > 1:
            # An even split of the whole matrix would give some devices only queries, and others only values.
            parts = [
                spmd.mark_sharding_with_gradients(part.clone(), mesh, ("tensor", None)) for part in weight.split(widths)
            ]
            return [_dense(inputs, part) for part in parts]
    return list(_dense(inputs, weight).split(widths, dim=-1))


def _norm(inputs: Tensor, scale: Tensor) -> Tensor:
    wide = inputs.float()
    return (wide * torch.rsqrt((wide * wide).mean(-1, keepdim=True) + _NORM_EPSILON) * scale).to(inputs.dtype)


def _angles(length: int, config: ModelConfig) -> Tensor:
    half = config.head_width // 2
    frequencies: Tensor = config.rope_base ** (-torch.arange(half) / half)
    return torch.arange(length)[:, None, None] * frequencies


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    """Rotary position embedding, on [row, position, head, feature]."""
    sin, cos = angles.sin(), angles.cos()
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)


def _recomputed(function: Callable[..., Tensor], *inputs: Tensor) -> Tensor:
    """Keeps nothing that the function computes on the way: the backward pass computes it again."""
    if not torch.is_grad_enabled():
        return function(*inputs)
    if inputs[0].device.type == "xla":  # With PyTorch's own, the compiler would merge the two computations.
        from torch_xla.utils.checkpoint import checkpoint
    else:
        from torch.utils.checkpoint import checkpoint
    result: Tensor = checkpoint(function, *inputs, use_reentrant=True, preserve_rng_state=False)
    return result


def _in_blocks(function: Callable[..., Tensor], block: int, split: list[Tensor], *whole: Tensor) -> Tensor:
    """`function(start, *slices, *whole)` over blocks of positions (axis 1), joined again."""
    length = split[0].shape[1]
    if length <= block:
        return function(0, *split, *whole)
    results = [
        _recomputed(partial(function, start), *(array[:, start : start + block] for array in split), *whole)
        for start in range(0, length, block)
    ]
    return torch.cat(results, dim=1)


def _attend(start: int, grouped: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    scores = torch.einsum("bqhgf,bkhf->bhgqk", grouped, keys).float() * keys.shape[-1] ** -0.5
    hidden = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).triu(start + 1)
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
    return torch.einsum("bhgqk,bkhf->bqhgf", weights.to(values.dtype), values)


def _losses(_start: int, features: Tensor, targets: Tensor, output: Tensor) -> Tensor:
    logits = _dense(features, output).float()
    # A mask fuses into the reduction; picking by index would cost a scatter in the backward pass.
    is_wanted = targets[..., None] == torch.arange(len(output), device=targets.device)
    return -(logits.log_softmax(-1) * is_wanted).sum(-1)


class Layer(nn.Module):
    """One block of attention and MLP."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        # Each layer adds to the stream twice; this keeps the sum's variance independent of depth.
        residual_variance = 1 / (2 * config.num_layers)
        self.attention_scale = nn.Parameter(torch.ones(config.width))
        self.qkv = _uniform((config.num_heads + 2 * config.num_kv_heads) * config.head_width, config.width)
        self.attention_out = _uniform(config.width, config.width, residual_variance)
        self.mlp_scale = nn.Parameter(torch.ones(config.width))
        self.gate_up = _uniform(2 * config.mlp_width, config.width)
        self.mlp_out = _uniform(config.width, config.mlp_width, residual_variance)

    def forward(self, stream: Tensor, angles: Tensor) -> Tensor:
        config = self.config
        kv_width = config.num_kv_heads * config.head_width
        projected = _fused(_norm(stream, self.attention_scale), self.qkv, [config.width, kv_width, kv_width])
        queries, keys, values = (part.unflatten(-1, (-1, config.head_width)) for part in projected)
        grouped = _rotate(queries, angles).unflatten(2, (config.num_kv_heads, -1))
        attended = _in_blocks(_attend, config.attention_block, [grouped], _rotate(keys, angles), values)
        stream = stream + _dense(attended.flatten(2), self.attention_out)

        gate, up = _fused(_norm(stream, self.mlp_scale), self.gate_up, [config.mlp_width] * 2)
        return stream + _dense(functional.silu(gate) * up, self.mlp_out)


class Transformer(nn.Module):
    """The whole model, from tokens to logits."""

    def __init__(self, config: ModelConfig, vocab_size: int) -> None:
        super().__init__()
        self.config = config
        self.embedding = _uniform(vocab_size, config.width)
        self.output = self.embedding if config.tie_embeddings else _uniform(vocab_size, config.width)
        self.layers = nn.ModuleList(Layer(config) for _ in range(config.num_layers))
        self.final_scale = nn.Parameter(torch.ones(config.width))

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """The loss of each target in nats, given the tokens up to its position. All three are [row, position]."""
        config = self.config
        stream = (functional.embedding(tokens, self.embedding) * config.width**0.5).to(
            getattr(torch, config.compute_dtype)
        )
        angles = _angles(tokens.shape[1], config).to(stream.device)  # One transfer for all the layers.
        for layer in self.layers:
            stream = _recomputed(layer, stream, angles) if config.recomputes_layers() else layer(stream, angles)
        return _in_blocks(_losses, config.loss_block, [_norm(stream, self.final_scale), targets], self.output)
