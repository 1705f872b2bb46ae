"""Faults in saves, snapshots, copies, restarts and resizes. A run must end as an undisturbed one, leaving nothing."""

import argparse
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil

import tpu_ray
from benchmarks.faults import Faults, actor_of, snapshot_files
from benchmarks.figures import judge
from benchmarks.jobs import CONFIG_DIR, Bench, Run, wait_for
from tpu_ray.tracking.outcome import INTERRUPTED

JOB = (
    *(CONFIG_DIR, "workload=regression", "num_slices=2", "train.sharding=fsdp", "train.mesh={fsdp:-1}"),
    *("checkpoint.every=25", "checkpoint.snapshot_every=2", "stall_timeout_s=5"),
    *("recovery.max_failures=999", "recovery.max_without_progress=99", "recovery.max_per_slice=999"),
    "recovery.backoff_s=0",
)
FIXED = {"kill": 8, "stop": 2, "sigterm": 3, "actor": 2, "node": 1, "drain": 1, "snapshot": 4, "copy": 3}
ELASTIC = FIXED | {"node": 5, "drain": 2}
MAX_GROWTH = 1.1
MAX_LOSS_GAP = 1e-4


def disturb(run: Run, faults: Faults, weights: dict[str, int], count: int, rng: random.Random) -> dict[str, list[int]]:
    """Gives the bytes that were in use before each fault."""

    def own_bytes(process: psutil.Process) -> int:
        memory = process.memory_info()
        return memory.rss - memory.shared

    in_use: dict[str, list[int]] = {"the driver": [], "an actor": [], "an actor's snapshots": []}
    wait_for(lambda: run.events.named("step"))
    while faults.kinds.total() < count:
        # Counted from the start of the runtimes, so that about a third strike before training has resumed.
        time.sleep(rng.uniform(0, 4))
        with suppress(psutil.NoSuchProcess, FileNotFoundError, IndexError):
            actor = actor_of(faults.runtimes()[0])
            in_use["the driver"].append(own_bytes(psutil.Process(run.process.pid)))
            in_use["an actor"].append(own_bytes(actor))
            if held := sum(file.stat().st_size for file in snapshot_files(actor.pid)):
                in_use["an actor's snapshots"].append(held)
        [kind] = rng.choices(list(weights), list(weights.values()))
        faults.strike(kind)
    done = len(run.events.named("step"))
    wait_for(lambda: len(run.events.named("step")) > done)
    return in_use


def leftovers() -> list[list[str]]:
    """The commands of runtimes, and of whatever else holds a snapshot. It looks at the whole machine."""
    return [
        process.info["cmdline"]
        for process in psutil.process_iter(["cmdline"])
        if "runtime/boot.py" in " ".join(process.info["cmdline"] or []) or snapshot_files(process.pid)
    ]


def soak(bench: Bench, count: int, rng: random.Random, *, is_elastic: bool) -> list[bool]:
    with tpu_ray.emulate("v4-16", 2, dashboard=False) as pod:
        train = partial(bench.pipeline, *JOB, slice_name="v4-16")
        run = train("train.steps=1000000", *["min_slices=1"] * is_elastic)
        faults = Faults(run, pod, rng)
        try:
            in_use = disturb(run, faults, ELASTIC if is_elastic else FIXED, count, rng)
        finally:
            run.process.terminate()
        run.finish(INTERRUPTED)
        # It may have been stopped while it was repeating steps.
        steps = f"train.steps={max(event['step'] for event in run.events.named('step')) + 1}"
        ended = train(steps, f"resume={run.folder}").summary()
        calm = train(steps, "checkpoint.every=1000000", "checkpoint.snapshot_every=off")
        same_weights = ended["state_digest"] == calm.summary()["state_digest"]
        left = leftovers()
    losses = {event["step"]: event["metrics"]["train/loss"] for event in calm.events.named("step")}
    gap = max(abs(losses[event["step"]] - event["metrics"]["train/loss"]) for event in run.events.named("step"))
    print(f"\n{faults.kinds.total()} faults in {ended['steps']} steps, {'with' if is_elastic else 'without'} resizes")
    print(f"  kinds: {dict(faults.kinds)}\n  moments: {dict(faults.moments)}")
    print(f"  restored from: {dict(Counter(event['source'] for event in run.events.named('restored')))}")
    print(f"  resizes: {len(run.events.named('resized'))}; the same weights: {same_weights}")
    met = [
        is_elastic or same_weights,
        judge("largest gap in a loss, in millionths", gap * 1e6, at_most=MAX_LOSS_GAP * 1e6 * is_elastic),
        judge(f"processes left {left or ''}", len(left), at_most=0),
    ]
    for moment in ["snapshot", "copy", *["resize"] * is_elastic]:
        met.append(judge(f"faults during a {moment}", faults.moments[moment], at_least=1))
    for name, series in in_use.items():
        quarters = [float(np.median(part)) / 2**20 for part in np.array_split(series, 4)]
        # In the first, malloc's arenas are still filling: there is one for each of up to 8 threads a core.
        what = f"{name}: {', '.join(f'{own:.0f}' for own in quarters)} MiB by quarter; the last against the second"
        met.append(judge(what, quarters[3] / quarters[1], at_most=MAX_GROWTH))
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200, help="for both runs together")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=["fixed", "elastic"], default=["fixed", "elastic"])
    options, met = parser.parse_args(), []
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch))
        for name in options.only:
            rng = random.Random(f"{name} {options.seed}")
            met += soak(bench, options.faults // 2, rng, is_elastic=name == "elastic")
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
