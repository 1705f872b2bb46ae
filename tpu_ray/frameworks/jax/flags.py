"""Compiles with a workload's flags for libtpu. They are options of one compile, since an unknown flag in
LIBTPU_INIT_ARGS would end the process."""

import logging
import os
import re
from collections.abc import Mapping

import jax

from tpu_ray.workload import optional_method

# `import jax` adds this one on a TPU.
_JAX_OWN = "--xla_tpu_use_enhanced_launch_barrier=true"


def flags_of(workload: object, device_kind: str) -> dict[str, str]:
    """Empty if the user has set flags of their own, since flags are tuned as a set."""
    choose = optional_method(workload, "_compiler_flags")
    if choose is None or set(os.environ.get("LIBTPU_INIT_ARGS", "").split()) - {_JAX_OWN}:
        return {}
    # XLA reads "True" for every kind of flag, and "true" only for some.
    return {name: str(value) for name, value in choose(device_kind).items()}


def compile_with(lowered: jax.stages.Lowered, flags: Mapping[str, str]) -> jax.stages.Compiled:
    """Goes on without a flag that the compiler refuses by name, and without any if it fails in another way."""
    if not flags:
        return lowered.compile()
    try:
        return lowered.compile(dict(flags))
    except jax.errors.JaxRuntimeError as error:
        reason = str(error).strip().partition("\n")[0]
    refused = sorted(set(re.findall(r"\w+", reason)) & set(flags) or flags)
    compiled = compile_with(lowered, {name: value for name, value in flags.items() if name not in refused})
    logging.getLogger("tpu_ray").warning(
        "The step was compiled without %s, and may be slower. The compiler said: %s", ", ".join(refused), reason
    )
    return compiled
