"""What the commands that need no cluster import, and how long they take."""

import subprocess
import sys
import time
from functools import partial

from benchmarks.figures import in_turn, judge, show
from benchmarks.jobs import Bench

HEAVY = {"ray", "jax", "torch", "torch_xla", "mlflow"}


def measure(bench: Bench) -> list[bool]:
    imported: set[str] = set()

    def seconds(argument: str) -> float:
        began, command = time.perf_counter(), [sys.executable, "-X", "importtime", "-m", "tpu_ray.cli", argument]
        lines = subprocess.run(
            command, input="Failed to get global TPU topology", capture_output=True, text=True
        ).stderr
        imported.update(line.rpartition("|")[2].strip() for line in lines.splitlines())
        return time.perf_counter() - began

    show(
        "Seconds for",
        in_turn({f"tpu-ray {name}": partial(seconds, name) for name in ("--help", "explain")}, bench.rounds),
    )
    if "typer" not in imported:
        raise AssertionError("The commands did not run.")
    return [judge("Ray, MLflow and frameworks imported:", len(imported & HEAVY), at_most=0)]
