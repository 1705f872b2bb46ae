"""Compiles every model preset with the TPU compiler, for five generations. Exits 1 if one doesn't fit.

python benchmarks/compile_presets.py
python benchmarks/compile_presets.py --model 8b --slice v4-32 --table
"""

import argparse
import resource
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from omegaconf import OmegaConf

from tpu_ray.core.text import size
from tpu_ray.fit.predict import predict
from tpu_ray.fit.spec import FitSpec
from tpu_ray.slices.shape import resolve_slice
from tpu_ray.workload import Rows, Workload

PRESETS = Path(__file__).parents[1] / "conf" / "model"
SLICES = ["v4-32", "v5e-32", "v5p-16", "v6e-16", "tpu7x-8"]


class BlankCorpus:
    """Only shapes reach the compiler."""

    vocab_size = 256

    def windows(self, rows: Rows, length: int) -> np.ndarray:
        return np.zeros((len(rows), length), np.int32)


def make_workload(model: dict[str, Any]) -> Workload:
    from pipelines.workloads.jax_lm import JaxLm

    return JaxLm(model, BlankCorpus())


def children_cpu_s() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def main() -> int:
    presets = sorted(file.stem for file in PRESETS.glob("*.yaml"))
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", nargs="+", default=presets, choices=presets)
    parser.add_argument("--slice", nargs="+", default=[*map(resolve_slice, SLICES)], type=resolve_slice)
    parser.add_argument("--table", action="store_true", help="show what the memory is needed for")
    options = parser.parse_args()

    all_fit = True
    for name in options.model:
        model: Any = OmegaConf.to_container(OmegaConf.load(PRESETS / f"{name}.yaml"))
        mesh = model.pop("_mesh_", None)
        for shape in options.slice:
            started, cpu_before = time.monotonic(), children_cpu_s()
            fit = predict(FitSpec(partial(make_workload, model), sharded=True, mesh=mesh), shape, model["batch_size"])
            took = f"{time.monotonic() - started:.0f} s, {children_cpu_s() - cpu_before:.0f} s of CPU"
            print(f"{name}: {fit.table() if options.table else fit} ({took})", flush=True)
            all_fit &= fit.fits
    print(f"The largest process took {size(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)}.")
    return 0 if all_fit else 1


if __name__ == "__main__":
    sys.exit(main())
