"""Fine-tunes any Hugging Face causal language model with torch_xla."""

import copy
import json
import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils.logging import disable_progress_bar

from pipelines.data.corpus import Batch, Corpus
from pipelines.data.examples import Examples
from pipelines.data.pretrained import Pretrained
from pipelines.data.pretrained_tokenizer import settings_as_trained
from pipelines.workloads.hf_config import ADAPTER_FOLDER, FineTuning
from pipelines.workloads.tensor_specs import tensor_specs
from pipelines.workloads.torch_lm import State, decay_groups, update, warm_up_and_decay
from tpu_ray import Rows
from tpu_ray.core import InputError

# By the names of Llama and its kin, and of GPT-2, whose matrices are stored the other way round.
_MATRICES = {
    r"\.((q|k|v|gate|up)_proj|c_proj)(\.base_layer)?\.weight$": ("tensor", "fsdp"),
    r"\.((o|down)_proj|c_attn|c_fc)(\.base_layer)?\.weight$": ("fsdp", "tensor"),
}
_MAX_FILE_SIZE = "2GB"
_FINAL_RATE_SHARE = 0.1


class HfCausalLm:
    """The workload that fine-tunes a Hugging Face causal language model with torch_xla."""

    def __init__(self, model: str, corpus: Corpus | Examples, model_name: str | None = None, **settings: Any) -> None:
        """`model` is a folder on this host, and `model_name` what the user called it."""
        self._folder, self._name, self._corpus = model, model_name or model, corpus
        self._settings, self._shares_rows = FineTuning(**settings), isinstance(corpus, Examples) and corpus.shares_rows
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
            if self._shares_rows:
                _require_examples_kept_apart(model, self._corpus.seq_len)
        if (known := len(model.get_input_embeddings().weight)) < self._corpus.vocab_size:
            raise ValueError(f"The tokenizer has {self._corpus.vocab_size} tokens, but the model has only {known}.")
        if settings.lora_rank:
            model = self._with_adapter(model)
        assert settings.learning_rate
        optimizer = torch.optim.AdamW(decay_groups(model), settings.learning_rate, weight_decay=settings.weight_decay)
        # By default it never decays, so a finished run can be resumed with more steps.
        schedule = warm_up_and_decay(optimizer, settings.warmup_steps or 0, settings.decay_steps, _FINAL_RATE_SHARE)
        return {"model": model.train(), "optimizer": optimizer, "schedule": schedule}

    def partition_specs(self, state: State) -> Any:
        names = [name for name, _ in state["model"].named_parameters()]
        return tensor_specs({key: spec for key, spec in _MATRICES.items() if any(re.search(key, own) for own in names)})

    def batch(self, rows: Rows) -> Batch | np.ndarray:
        """Windows of text are tokens alone, since all of them count."""
        corpus, seq_len = self._corpus, self._settings.seq_len
        assert seq_len
        return corpus.batch(rows) if isinstance(corpus, Examples) else corpus.windows(rows, seq_len + 1)

    def step(self, state: State, batch: Any) -> tuple[State, dict[str, Any]]:
        parts = self._microbatches(batch)
        losses = (self._loss(state["model"], part) / len(parts) for part in parts)
        tokens = batch["lengths"].sum() if isinstance(batch, dict) else len(batch) * (batch.shape[1] - 1)
        return state, update(state, losses, self._settings.max_grad_norm) | {"tokens": tokens}

    def evaluate(self, state: State, batch: Any) -> dict[str, Any]:
        return {"loss": torch.stack([self._loss(state["model"], part) for part in self._microbatches(batch)]).mean()}

    def export(self, state: State, folder: Path) -> None:
        model = state["model"]
        if self._settings.lora_rank:
            model.peft_config["default"].base_model_name_or_path = self._name
            # Otherwise peft asks the hub whether the vocabulary has changed.
            model.save_pretrained(folder / ADAPTER_FOLDER, save_embedding_layers=False)
            # Merging adds to the weights in place, and the state is only lent.
            model = copy.deepcopy(model).merge_and_unload()
        model.save_pretrained(folder, max_shard_size=_MAX_FILE_SIZE)
        AutoTokenizer.from_pretrained(self._folder, trust_remote_code=False).save_pretrained(folder)
        shutil.copyfile(Path(self._folder, "tokenizer.json"), folder / "tokenizer.json")
        for name, settings in settings_as_trained(Pretrained.find(str(folder))).items():
            (folder / name).write_text(json.dumps(settings, indent=2) + "\n")

    def _with_adapter(self, model: Any) -> Any:
        from peft import LoraConfig, get_peft_model

        sizes: dict[str, Any] = {"r": self._settings.lora_rank, "lora_alpha": self._settings.alpha}
        is_transposed = any(type(module).__name__ == "Conv1D" for module in model.modules())
        config = LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", fan_in_fan_out=is_transposed, **sizes)
        return get_peft_model(model, config)

    def _microbatches(self, batch: Any) -> list[Any]:
        """Every count-th row, so that each device keeps the rows that it has."""
        batch = batch if isinstance(batch, dict) else {"tokens": batch}
        if (count := self._settings.microbatches or 1) == 1:
            return [batch]
        return [{name: own.unflatten(0, (-1, count))[:, at] for name, own in batch.items()} for at in range(count)]

    def _loss(self, model: Any, batch: Any) -> torch.Tensor:
        tokens = batch["tokens"].long()
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=self._settings.compute_dtype == "bfloat16"):
            logits = _logits(model, tokens[:, :-1], batch["positions"].long() if self._shares_rows else None)
        predicted = logits.flatten(0, 1).float(), tokens[:, 1:].flatten()
        if "weights" not in batch:
            return torch.nn.functional.cross_entropy(*predicted)
        losses = torch.nn.functional.cross_entropy(*predicted, reduction="none")
        loss: torch.Tensor = (losses * batch["weights"].flatten()).sum() / len(tokens)
        return loss


def _logits(model: Any, inputs: torch.Tensor, positions: torch.Tensor | None) -> Any:
    """Without a mask, transformers reads the rows back to look for padding or packing, and so splits the program."""
    if positions is None:
        return model(input_ids=inputs, attention_mask=torch.ones_like(inputs), use_cache=False).logits
    places = torch.arange(inputs.shape[1], device=inputs.device)
    back = places[:, None] - places
    is_hidden = (back < 0) | (back > positions[:, None, :, None])
    mask = is_hidden.float() * torch.finfo(torch.bfloat16).min
    return model(input_ids=inputs, attention_mask=mask, position_ids=positions, use_cache=False).logits


@torch.no_grad()
def _require_examples_kept_apart(model: Any, seq_len: int) -> None:
    """Some architectures take no mask or no positions, and a given mask replaces a sliding window."""
    window, tokens = getattr(model.config, "sliding_window", None), torch.arange(1, 7)[None]
    try:
        packed = _logits(model, tokens, torch.arange(6)[None] % 3)[:, 3:]
        is_apart = torch.allclose(packed, _logits(model, tokens[:, 3:], None), rtol=1e-4, atol=1e-3)
    except (RuntimeError, TypeError, ValueError):
        is_apart = False
    if not is_apart or (window and window < seq_len):
        cause = f"sliding window of {window} tokens" if is_apart else "attention"
        raise InputError(
            f"The {cause} of {type(model).__name__} does not suit examples that share a row. Set data.pack=false."
        )
