"""Faults at random moments, saves and restarts included. The run must end with an undisturbed run's weights."""

import argparse
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

import tpu_ray
from benchmarks.jobs import Bench, Run, wait_for
from tpu_ray.cluster.ray_internals import drain_node
from tpu_ray.cluster.survey import survey
from tpu_ray.emulator.pod import Pod
from tpu_ray.tracking.outcome import DIAGNOSED, INTERRUPTED

EXAMPLE = Path(__file__).parents[1] / "docs/examples/jax"
JOB = (
    *("--config-dir", str(EXAMPLE), "workload._target_=spirals.Spirals", "~workload.model", "~workload._corpus_"),
    *("~workload._check_", "+workload.width=512", "+workload.learning_rate=0.001"),
    *("train.sharding=fsdp", "checkpoint.every=5", "stall_timeout_s=4"),
    *("recovery.max_failures=999", "recovery.max_without_progress=99", "recovery.max_per_slice=999"),
    "recovery.backoff_s=0",
)
WEIGHTS = {"kill": 10, "stop": 3, "sigterm": 3, "actor": 2, "node": 1, "drain": 1}
MAX_GROWTH = 1.1


def strike(kind: str, rank: int, runtime: psutil.Process, pod: Pod) -> None:
    if kind == "actor":
        runtime.parent().parent().kill()
    elif kind in ("node", "drain"):
        if kind == "drain":
            drain_node(pod.address, survey()[0].members[rank].node_id)
            runtime.wait(60)
        pod.replace_host(rank)
    else:
        runtime.send_signal({"kill": signal.SIGKILL, "stop": signal.SIGSTOP, "sigterm": signal.SIGTERM}[kind])


def disturb(run: Run, pod: Pod, faults: int, rng: random.Random) -> tuple[Counter[str], dict[str, list[int]]]:
    struck: Counter[str] = Counter()
    resident: dict[str, list[int]] = {"driver": [], "actor": []}
    wait_for(lambda: run.events.named("step"))
    while struck.total() < faults:
        [kind], rank = rng.choices(list(WEIGHTS), list(WEIGHTS.values())), rng.randrange(2)
        # Counted from the start of the runtimes, so that about a third strike before training has resumed.
        time.sleep(rng.uniform(0, 3))
        started, restarts = run.events.named("runtime_started"), len(run.events.named("restart"))
        with suppress(psutil.NoSuchProcess):
            runtime = psutil.Process([event["pid"] for event in started if event["rank"] == rank][-1])
            resident["driver"].append(psutil.Process(run.process.pid).memory_info().rss)
            resident["actor"].append(runtime.parent().parent().memory_info().rss)
            strike(kind, rank, runtime, pod)
            struck[kind] += 1
            expected = len(started) + 2
            wait_for(lambda n=expected: len(run.events.named("runtime_started")) >= n or run.process.poll())
            if run.process.poll() is not None:
                sys.exit(f"The run ended after {kind} on host {rank}: {run.summary(DIAGNOSED)['diagnosis']}")
            cause = run.events.named("restart")[restarts]["diagnosis"]
            print(f"{struck.total()}: {kind} on host {rank}: {cause['cause']} on {cause['hosts']}", flush=True)
    return struck, resident


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, tpu_ray.emulate("v4-16", dashboard=False) as pod:
        train = partial(Bench(Path(scratch)).pipeline, *JOB, slice_name="v4-16")
        run = train("train.steps=1000000")
        try:
            struck, resident = disturb(run, pod, options.faults, random.Random(options.seed))
            done = len(run.events.named("step"))
            wait_for(lambda: len(run.events.named("step")) > done)
        finally:
            run.process.send_signal(signal.SIGINT)
        steps = f"train.steps={run.summary(INTERRUPTED)['steps'] + 1}"
        ended = train(steps, f"resume={run.folder}").summary()
        calm = train(steps, "checkpoint.every=1000000")
        same_weights = ended["state_digest"] == calm.summary()["state_digest"]
        losses = {event["step"]: event["metrics"]["train/loss"] for event in calm.events.named("step")}
        same_losses = all(losses.get(e["step"]) in (e["metrics"]["train/loss"], None) for e in run.events.named("step"))
        left = [
            p.pid for p in psutil.process_iter(["cmdline"]) if "runtime/boot.py" in " ".join(p.info["cmdline"] or [])
        ]
    print(f"{struck.total()} faults {dict(struck)} in {ended['steps']} steps")
    print(f"same losses: {same_losses}; same weights: {same_weights}; processes left: {len(left)}")
    flat = True
    for name, series in resident.items():
        early, late = (statistics.median(part) for part in (series[: len(series) // 4], series[-len(series) // 4 :]))
        print(f"{name}: {early / 2**20:.0f} MiB in the first quarter, {late / 2**20:.0f} MiB in the last")
        flat = flat and late <= early * MAX_GROWTH
    sys.exit(0 if same_losses and same_weights and flat and not left else 1)


if __name__ == "__main__":
    main()
