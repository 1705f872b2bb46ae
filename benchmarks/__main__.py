"""Runs each comparison side by side on the emulator, several times in turn. Exits 1 if a target is missed."""

import argparse
import sys
import tempfile
from pathlib import Path

import tpu_ray
from benchmarks import calls, footprint, imports, kills, programs, scaling, starts, throughput
from benchmarks.jobs import Bench
from tpu_ray.cluster.connection import ray_kept_quiet

ON_A_V4_32 = {
    "calls": calls.measure,
    "starts": starts.measure,
    "kills": kills.measure,
    "sleeping": throughput.measure_sleeping,
    "throughput": throughput.measure_cpu_bound,
    "footprint": footprint.measure,
}
OTHERS = {"scaling": scaling.measure, "imports": imports.measure, "programs": programs.measure}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*ON_A_V4_32, *OTHERS], default=[*ON_A_V4_32, *OTHERS])
    parser.add_argument("--rounds", type=int, default=3)
    options, met = parser.parse_args(), []
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch, ray_kept_quiet():
        bench = Bench(Path(scratch), options.rounds)
        if shared := [measure for name, measure in ON_A_V4_32.items() if name in options.only]:
            with tpu_ray.emulate("v4-32", dashboard=False):
                met += [outcome for measure in shared for outcome in measure(bench)]
        met += [outcome for name, measure in OTHERS.items() if name in options.only for outcome in measure(bench)]
    print(f"\n{sum(met)} of {len(met)} met. All of this is emulated, and none of it is a TPU's figure.")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
