"""Keeps torch_xla from importing JAX merely because it is installed, as `mark_sharding` and `xp.Trace` would."""

import sys
from collections.abc import Callable
from typing import Any

from torch_xla._internal.jax_workarounds import maybe_get_jax, maybe_get_torchax
from torch_xla.debug import profiler
from torch_xla.distributed.spmd import xla_sharding


def leave_jax_alone() -> None:
    xla_sharding.maybe_get_jax = profiler.maybe_get_jax = _if_imported("jax", maybe_get_jax)
    xla_sharding.maybe_get_torchax = _if_imported("torchax", maybe_get_torchax)


def _if_imported(name: str, fetch: Callable[..., Any]) -> Callable[..., Any]:
    """Code that needs the module, such as a Pallas kernel, has imported it."""
    return lambda *args, **kwargs: fetch(*args, **kwargs) if name in sys.modules else None
