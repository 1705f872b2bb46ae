"""How the built-in transformers use a mesh's tensor axis."""

from collections.abc import Mapping
from typing import Any

from tpu_ray import specs_by_path


def table_spec(vocab_size: int) -> tuple[Any, ...]:
    """By token where any usual size of the axis divides the vocabulary, since that is how the logits are split."""
    return ("tensor", "fsdp") if vocab_size % 64 == 0 else (None, ("fsdp", "tensor"))


def tensor_specs(rules: Mapping[str, tuple[Any, ...]]) -> Any:
    """The mesh need have no fsdp axis. If it has no tensor axis, the default rule splits every array."""
    without_fsdp = {
        pattern: tuple("tensor" if axes and "tensor" in axes else None for axes in spec)
        for pattern, spec in rules.items()
    }
    return specs_by_path([*rules.items(), *without_fsdp.items()], optional=["fsdp", "tensor"])
