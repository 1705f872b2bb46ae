"""Stands in for the TPU compiler alone, in the process that `fit` starts. Tracing, sharding and all of `fit` are real.

XLA's CPU compiler takes its place, for as many devices as the topology has, and refuses a step over the generation's
HBM in libtpu's words. So sizes that follow from shapes are right, but temporaries are not those of a TPU.
"""

import sys
from math import prod
from pathlib import Path
from types import ModuleType, SimpleNamespace

from tests.speed import STARTUP
from tpu_ray.runtime.imports import when_imported

# Devices on a chip, and the GiB that each can use, as libtpu 0.0.42 gave them.
_CHIPS = {
    "v2": (2, 7.48),
    "v3": (2, 15.48),
    "v4": (1, 30.75),
    "v5e": (1, 15.75),
    "v5p": (1, 95.74),
    "v6e": (1, 31.25),
    "tpu7x": (2, 94.75),
}


def standin_compiler(folder):
    """The variables with which a Python gets it."""
    install_it = f"import runpy; runpy.run_path({__file__!r})['install']()"
    (folder / "sitecustomize.py").write_text(f"{(STARTUP / 'sitecustomize.py').read_text()}\n{install_it}")
    return {"PYTHONPATH": f"{folder}:{Path(__file__).parents[2]}"}


def install():
    when_imported("tpu_ray.fit.compiler", _replace_compiler)


def _replace_compiler(_):
    import jax
    from jax.experimental import topologies

    compile_for_cpu = jax.stages.Lowered.compile

    def describe(name, platform, *, chips_per_host_bounds, num_slices, chip_config_name=None):
        generation, topology = name.split(":")
        per_chip, gib = _CHIPS[generation]
        if generation == "v4" and chip_config_name != "megacore":
            per_chip, gib = 2, gib / 2
        jax.config.update("jax_num_cpu_devices", prod(map(int, topology.split("x"))) * per_chip * num_slices)
        jax.Device.device_memory_bytes_limit = int(gib * 2**30)
        return SimpleNamespace(devices=jax.devices())

    def compile_within_hbm(lowered):
        compiled = compile_for_cpu(lowered)
        needed, limit = compiled.memory_analysis().peak_memory_in_bytes, jax.Device.device_memory_bytes_limit
        if needed > limit:
            raise jax.errors.JaxRuntimeError(
                "RESOURCE_EXHAUSTED: XLA:TPU compile permanent error. Ran out of memory in memory space hbm. "
                f"Used {needed / 2**30:.2f}G of {limit / 2**30:.2f}G hbm."
            )
        return compiled

    sys.modules["libtpu"] = ModuleType("libtpu")
    topologies.get_topology_desc = describe
    jax.stages.Lowered.compile = compile_within_hbm
