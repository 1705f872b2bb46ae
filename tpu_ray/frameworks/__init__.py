"""One protocol, and the frameworks behind it. Start at `protocol.py`."""

import sys
from collections.abc import Callable, Collection
from functools import cache
from pkgutil import resolve_name
from typing import Any

from tpu_ray.core.errors import InputError
from tpu_ray.frameworks.protocol import Framework

# By name: the module whose arrays it converts, and its class.
_FRAMEWORKS = {
    "jax": ("jax", "tpu_ray.frameworks.jax.framework:Jax"),
    "torch_xla": ("torch", "tpu_ray.frameworks.torch_xla.framework:TorchXla"),
}
# The first that a script imports decides. A torch_xla script may use JAX for kernels, and a JAX script torch for its
# loader and transformers for its tokenizer. The last rows' libraries import torch_xla on a script's behalf.
_IMPLIED = (
    ("torch_xla", ("torch_xla",)),
    ("jax", ("jax", "flax", "optax", "equinox", "orbax", "haiku", "haliax", "levanter", "MaxText", "maxtext", "tunix")),
    ("torch_xla", ("torch", "accelerate", "trl", "peft", "lightning", "pytorch_lightning", "lightning_fabric")),
    ("torch_xla", ("transformers", "diffusers", "sentence_transformers", "timm", "torchvision")),
)


@cache
def framework_class(name: str) -> type[Framework]:
    if name not in _FRAMEWORKS:
        raise InputError(f"There is no framework called {name!r}. Choose one of: {', '.join(_FRAMEWORKS)}.")
    found: type[Framework] = resolve_name(_FRAMEWORKS[name][1])
    return found


def converters() -> list[Callable[[Any], Any]]:
    """For the frameworks that this process has imported; there can be no arrays of the others."""
    return [framework_class(name).portable for name, (module, _) in _FRAMEWORKS.items() if module in sys.modules]


def imported_in(modules: Collection[str]) -> tuple[str, str | None]:
    """The framework for a script with these imports, and the import that decides it."""
    return next(((framework, own) for framework, names in _IMPLIED for own in names if own in modules), ("jax", None))
