"""The reference workload in plain PyTorch: a transformer that learns to predict a corpus's next token."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from pipelines.data.corpus import Corpus
from pipelines.workloads.lm_config import ModelConfig
from pipelines.workloads.tensor_specs import table_spec, tensor_specs
from pipelines.workloads.torch_transformer import Transformer
from tpu_ray import Rows

State = dict[str, Any]


def warm_up_and_decay(optimizer: torch.optim.Optimizer, warmup: int, decay: int | None, final_fraction: float) -> Any:
    """A linear warm-up from above zero, then a cosine. Without `decay`, the rate stays at its peak."""

    def fraction(update: int) -> float:
        if update < warmup or not decay:
            return min(1.0, (update + 1) / (warmup + 1))
        cosine = (1 + math.cos(math.pi * min(1, (update - warmup) / decay))) / 2
        return final_fraction + (1 - final_fraction) * cosine

    return torch.optim.lr_scheduler.LambdaLR(optimizer, fraction)


def decay_groups(model: torch.nn.Module) -> list[dict[str, Any]]:
    """Matrices decay; scales and biases don't."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return [
        {"params": [weight for weight in trained if weight.ndim > 1]},
        {"params": [weight for weight in trained if weight.ndim <= 1], "weight_decay": 0.0},
    ]


def update(state: State, losses: Iterable[torch.Tensor], max_grad_norm: float) -> dict[str, Any]:
    """On the sum of the losses. Each is taken back through the model before the next is computed."""
    state["optimizer"].zero_grad()
    parts = []
    for part in losses:
        part.backward()
        parts.append(part.detach())
    grad_norm = torch.nn.utils.clip_grad_norm_(state["model"].parameters(), max_grad_norm)
    state["optimizer"].step()
    state["schedule"].step()
    return {"loss": sum(parts[1:], parts[0]), "grad_norm": grad_norm}


class TorchLm:
    """The reference workload in PyTorch: the same transformer as `JaxLm`."""

    def __init__(self, model: Mapping[str, Any], corpus: Corpus) -> None:
        self.config = ModelConfig.from_dict(model)
        self._corpus = corpus
        self._vocab_size = self.config.vocab_size_for(corpus.vocab_size)

    def init(self, seed: int) -> State:
        config = self.config
        torch.manual_seed(seed)
        model = Transformer(config, self._vocab_size)
        optimizer = torch.optim.AdamW(
            decay_groups(model), config.learning_rate, betas=(0.9, 0.95), weight_decay=config.weight_decay
        )
        schedule = warm_up_and_decay(optimizer, config.warmup_steps, config.decay_steps, config.final_rate_fraction)
        return {"model": model, "optimizer": optimizer, "schedule": schedule}

    def partition_specs(self, state: State) -> Any:
        """The first matrix of each block is split by its outputs, and the second by its inputs."""
        return tensor_specs(
            {
                "(qkv|gate_up)$": ("tensor", "fsdp"),
                "_out$": ("fsdp", "tensor"),
                "/(embedding|output)$": table_spec(self._vocab_size),
            }
        )

    def batch(self, rows: Rows) -> NDArray[np.int32]:
        return self._corpus.windows(rows, self.config.seq_len + 1)

    def step(self, state: State, batch: torch.Tensor) -> tuple[State, dict[str, Any]]:
        metrics = update(state, [self.evaluate(state, batch)["loss"]], self.config.max_grad_norm)
        flops = len(batch) * self.config.row_flops(self._corpus.vocab_size)
        return state, metrics | {"tokens": len(batch) * self.config.seq_len, "model_flops": flops}

    def evaluate(self, state: State, batch: torch.Tensor) -> dict[str, Any]:
        return {"loss": state["model"](batch[:, :-1], batch[:, 1:]).mean()}
