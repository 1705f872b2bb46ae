"""How a Hugging Face model is fine-tuned. Imports no framework, so that the driver can check it."""

import math
from dataclasses import dataclass
from typing import Any

from tpu_ray.core import InputError


@dataclass(frozen=True)
class FineTuning:
    """The checked settings of `HfCausalLm`."""

    seq_len: int
    """Tokens that one row predicts."""
    learning_rate: float
    """AdamW's rate after the warm-up. It then stays, so a finished run can be resumed with more steps."""
    warmup_steps: int
    weight_decay: float
    max_grad_norm: float

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            whole, may_be_zero = name in ("seq_len", "warmup_steps"), name in ("warmup_steps", "weight_decay")
            is_number = type(value) is int or (type(value) is float and not whole and math.isfinite(value))
            if not is_number or value < 0 or (value == 0 and not may_be_zero):
                wanted = f"a {'whole ' * whole}number{', 0 or more' if may_be_zero else ' above 0'}"
                raise InputError(f"workload.{name} must be {wanted}, but is {value!r}.")


def check_arguments(model: str, **settings: Any) -> None:
    """Runs on the driver, before there is a cluster."""
    FineTuning(**settings)
