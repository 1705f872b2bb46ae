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


@cache
def framework_class(name: str) -> type[Framework]:
    if name not in _FRAMEWORKS:
        raise InputError(f"There is no framework called {name!r}. Choose one of: {', '.join(_FRAMEWORKS)}.")
    found: type[Framework] = resolve_name(_FRAMEWORKS[name][1])
    return found


def converters() -> list[Callable[[Any], Any]]:
    """For the frameworks that this process has imported; there can be no arrays of the others."""
    return [framework_class(name).portable for name, (module, _) in _FRAMEWORKS.items() if module in sys.modules]


def imported_in(modules: Collection[str]) -> str:
    """The framework for a script with these imports. JAX comes last, since other frameworks' scripts use it too."""
    named = [name for name in reversed(_FRAMEWORKS) if name in modules]
    if not named and {"flax", "optax", "equinox", "orbax"} & set(modules):
        return "jax"  # Such a script has torch only for its data loader.
    # Accelerate and Lightning import torch_xla on a script's behalf.
    implied = [name for name, (module, _) in _FRAMEWORKS.items() if module in modules]
    return [*named, *implied, "jax"][0]
