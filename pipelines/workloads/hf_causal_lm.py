"""Fine-tunes a Hugging Face causal language model on a corpus."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from pipelines.data.corpus import Corpus
from pipelines.workloads.hf_config import FineTuning
from pipelines.workloads.tensor_specs import tensor_specs
from pipelines.workloads.torch_lm import State, decay_groups, update
from tpu_ray import Rows

# By the names of Llama and its kin, and of GPT-2, whose matrices are stored the other way round.
_MATRICES = {
    r"\.((q|k|v|gate|up)_proj|c_proj)\.weight$": ("tensor", "fsdp"),
    r"\.((o|down)_proj|c_attn|c_fc)\.weight$": ("fsdp", "tensor"),
}


class HfCausalLm:
    """The workload that fine-tunes a Hugging Face causal language model with torch_xla."""

    def __init__(self, model: str, corpus: Corpus, **settings: Any) -> None:
        """`model` is a folder on this host."""
        self._folder, self._corpus, self._settings = model, corpus, FineTuning(**settings)
        disable_progress_bar()  # type: ignore[no-untyped-call]

    def init(self, seed: int) -> State:
        settings = self._settings
        if torch.get_default_device().type == "meta":  # Only the shapes are wanted.
            config = AutoConfig.from_pretrained(self._folder, trust_remote_code=False)
            model = AutoModelForCausalLM.from_config(  # type: ignore[no-untyped-call]
                config, dtype=torch.float32, trust_remote_code=False
            )
        else:
            model = AutoModelForCausalLM.from_pretrained(self._folder, dtype=torch.float32, trust_remote_code=False)
        if (known := len(model.get_input_embeddings().weight)) < self._corpus.vocab_size:
            raise ValueError(f"The tokenizer has {self._corpus.vocab_size} tokens, but the model has only {known}.")
        optimizer = torch.optim.AdamW(decay_groups(model), settings.learning_rate, weight_decay=settings.weight_decay)
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda update: min(1.0, (update + 1) / (settings.warmup_steps + 1))
        )
        return {"model": model.train(), "optimizer": optimizer, "schedule": schedule}

    def partition_specs(self, state: State) -> Any:
        names = [name for name, _ in state["model"].named_parameters()]
        return tensor_specs({key: spec for key, spec in _MATRICES.items() if any(re.search(key, own) for own in names)})

    def batch(self, rows: Rows) -> NDArray[np.int32]:
        return self._corpus.windows(rows, self._settings.seq_len + 1)

    def step(self, state: State, batch: torch.Tensor) -> tuple[State, dict[str, Any]]:
        metrics = update(state, self.evaluate(state, batch)["loss"], self._settings.max_grad_norm)
        return state, metrics | {"tokens": len(batch) * self._settings.seq_len}

    def evaluate(self, state: State, batch: torch.Tensor) -> dict[str, Any]:
        tokens = batch.long()
        inputs = tokens[:, :-1]
        # Without a mask, transformers reads the rows back to look for padding, and so splits the program.
        logits = state["model"](input_ids=inputs, attention_mask=torch.ones_like(inputs), use_cache=False).logits
        return {"loss": torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())}

    def export(self, state: State, folder: Path) -> None:
        state["model"].save_pretrained(folder)
        AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False).save_pretrained(folder)
