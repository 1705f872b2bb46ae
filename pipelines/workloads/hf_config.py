"""How a Hugging Face model is fine-tuned. Imports no framework, so that the driver can check it."""

import math
from dataclasses import dataclass
from typing import Any

from pipelines.data.pretrained import Pretrained
from pipelines.workloads.hf_architecture import OtherArchitecture, stored_weights, transformer_config
from pipelines.workloads.transformer_config import remat_policy
from tpu_ray.core import InputError

ADAPTER_FOLDER = "adapter"
"""Not the model's own: transformers would add an adapter that it finds there to weights that have it already."""

# The usual rates for a model of this width. Adam's best rate goes with the inverse of the width.
_USUAL_WIDTH, _USUAL_RATE, _USUAL_LORA_RATE, _MOST_FASTER = 4096, 2e-5, 2e-4, 8
_WHOLE = ("seq_len", "warmup_steps", "decay_steps", "microbatches", "lora_rank")
_MAY_BE_ZERO = ("warmup_steps", "weight_decay", "lora_rank")


@dataclass(frozen=True)
class FineTuning:
    """The checked settings of `Finetune` and `HfCausalLm`. docs/finetuning.md says what each None stands for."""

    seq_len: int | None
    """Tokens that one row predicts."""
    learning_rate: float | None
    """AdamW's rate after the warm-up."""
    warmup_steps: int | None
    weight_decay: float
    max_grad_norm: float
    decay_steps: int | None = None
    compute_dtype: str | None = None
    microbatches: int | None = None
    lora_rank: int | None = None
    lora_alpha: float | None = None
    remat: bool | str | None = None

    def __post_init__(self) -> None:
        if self.compute_dtype not in (None, "float32", "bfloat16"):
            raise InputError(f"workload.compute_dtype must be float32 or bfloat16, but is {self.compute_dtype!r}.")
        remat_policy("workload.remat", self.remat)
        for name, value in vars(self).items():
            if name in ("compute_dtype", "remat") or (value is None and name not in ("weight_decay", "max_grad_norm")):
                continue
            whole, may_be_zero = name in _WHOLE, name in _MAY_BE_ZERO
            is_number = type(value) is int or (type(value) is float and not whole and math.isfinite(value))
            if not is_number or value < 0 or (value == 0 and not may_be_zero):
                wanted = f"a {'whole ' * whole}number{', 0 or more' if may_be_zero else ' above 0'}"
                raise InputError(f"workload.{name} must be {wanted}, but is {value!r}.")
        if self.lora_alpha and not self.lora_rank:
            raise InputError("workload.lora_alpha scales an adapter, so set workload.lora_rank too.")

    def peak_rate(self, width: int) -> float:
        usual = _USUAL_LORA_RATE if self.lora_rank else _USUAL_RATE
        return self.learning_rate or usual * min(_USUAL_WIDTH / width, _MOST_FASTER)

    @property
    def remat_policy(self) -> str:
        return "full" if self.remat is None else remat_policy("workload.remat", self.remat)

    @property
    def alpha(self) -> float:
        return self.lora_alpha or 2 * (self.lora_rank or 0)


def check_arguments(model: str, **settings: Any) -> None:
    """For `HfCausalLm`. Runs on the driver, before there is a cluster."""
    checked = FineTuning(**settings)
    if unset := [name for name in ("seq_len", "learning_rate", "warmup_steps") if getattr(checked, name) is None]:
        raise InputError(f"workload.{unset[0]} must be a number, but is None.")
    if checked.remat is not None:
        raise InputError("workload.remat is a setting of workload=finetune alone.")
    if "://" in str(model):
        raise InputError("transformers reads only local folders. Copy the model to one, or use workload=finetune.")


def check_finetune(model: str, **settings: Any) -> None:
    """For `Finetune`. It refuses a model on the hub before its weights are fetched."""
    FineTuning(**settings)
    found = Pretrained.find(model, config_only=True)
    try:
        config = transformer_config(found)
    except OtherArchitecture as error:
        raise InputError(f"{error} Fine-tune it with workload=hf_causal_lm.") from None
    if not found.is_from_hub:
        stored_weights(Pretrained.find(model), config)
