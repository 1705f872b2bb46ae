"""Steps per second in the pipeline, with all its defaults on, against four bare JAX processes."""

import json
import math
import os
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from statistics import fmean, stdev
from typing import Any

import psutil

from benchmarks.figures import in_turn, judge, show
from benchmarks.jobs import Bench, Events, job_of, wait_for
from benchmarks.sleeping import build_library
from benchmarks.turns import Contender
from tpu_ray.host.probes.network import free_port
from tpu_ray.tracking.mlflow.cursor import tracked_launches

WARM_UP_STEPS = 50
TURNS_PER_ROUND = 2
# A turn takes in two of MLflow's writes, and about ten snapshots.
SETTLE_S, TIMED_S = 2, 10
# A sleeping device holds one of XLA's threads. With no more threads than devices, a dispatch would wait for the step.
VARIABLES = {"sleeping": {"PJRT_NPROC": "16"}, "dense": {}}


def _warm_loss(events: Events) -> float:
    """Waits for the warm-up's end."""
    [step] = wait_for(lambda: [event for event in events.named("step") if event["step"] == WARM_UP_STEPS])
    return float(step["metrics"]["train/loss"])


@contextmanager
def _ours(bench: Bench, name: str, workload: dict[str, Any]) -> Iterator[Contender]:
    variables = [f"+runtime.env.{variable}={value}" for variable, value in VARIABLES[name].items()]
    run = bench.pipeline(*job_of(name, **workload), *variables, "train.steps=10000000", "checkpoint.every=10000000")
    try:
        _warm_loss(run.events)
        wait_for(lambda: tracked_launches(run.folder)[0][1].offset)  # MLflow is being written to.
        driver = psutil.Process(run.process.pid)
        runtimes = [psutil.Process(event["pid"]) for event in run.events.named("runtime_started")]
        helpers = {"driver": [driver], "MLflow": driver.children(), "actors": [own.parents()[1] for own in runtimes]}
        with Contender(runtimes, run.events, helpers).frozen() as contender:
            yield contender
    finally:
        run.process.terminate()
        run.process.wait()


@contextmanager
def _bare(bench: Bench, name: str, workload: dict[str, Any]) -> Iterator[Contender]:
    coordinator, path = f"127.0.0.1:{free_port('127.0.0.1')}", bench.scratch / "bare.jsonl"
    arguments = [json.dumps([index, coordinator, name, workload, WARM_UP_STEPS, str(path)]) for index in range(4)]
    # A session each, as runtimes have: Linux may share the CPU out by session.
    options = {"stdout": subprocess.DEVNULL, "start_new_session": True, "env": os.environ | VARIABLES[name]}
    processes = [psutil.Popen([sys.executable, "-m", "benchmarks.bare_jax", own], **options) for own in arguments]
    contender = Contender(processes, Events(path))
    try:
        _warm_loss(contender.events)
        contender.freeze()
        yield contender
    finally:
        contender.freeze()  # Or each would report the others' death.
        for process in processes:
            process.kill()
            process.wait()
        path.unlink(missing_ok=True)


def _sized(bench: Bench, workload: dict[str, Any], step_ms: float) -> dict[str, Any]:
    """With as many repeats as make bare JAX's step a little longer than that, on this machine."""
    for _ in range(4):
        with _bare(bench, "dense", workload) as bare:
            found_ms = 1000 / bare.take_turn(1, 4)
        if step_ms <= found_ms <= 1.2 * step_ms:
            break
        workload = workload | {"repeats": max(1, round(workload["repeats"] * 1.1 * step_ms / found_ms))}
    return workload


def _race(bench: Bench, name: str, workload: dict[str, Any], target: float, turns: int) -> bool:
    with _bare(bench, name, workload) as bare, _ours(bench, name, workload) as ours:
        if not math.isclose(*(losses := [_warm_loss(own.events) for own in (ours, bare)]), rel_tol=1e-3):
            raise AssertionError(f"The contenders do not train the same model: their losses are {losses}")
        contenders = {"tpu_ray": ours, "bare JAX": bare}
        for contender in contenders.values():  # MLflow catches up on the steps that ran while it was starting.
            contender.take_turn(TIMED_S / 2, 0.5)
        samples = in_turn({who: partial(own.take_turn, SETTLE_S, TIMED_S) for who, own in contenders.items()}, turns)
    show(f"Steps per second of `{name}`, at {1000 / fmean(samples['bare JAX']):.1f} ms a step", samples)
    for who, contender in contenders.items():
        print(f"  CPU time of {who}: {contender.shares()}")
    ratios = [one / other for one, other in zip(*samples.values(), strict=True)]
    error = stdev(ratios) / math.sqrt(turns)
    what = f"mean ratio of neighbouring turns, with a standard error of {error:.3f}:"
    return judge(what, fmean(ratios), at_least=target)


def measure_sleeping(bench: Bench) -> list[bool]:
    library, turns = str(build_library(bench.scratch)), TURNS_PER_ROUND * bench.rounds
    return [
        _race(bench, "sleeping", {"step_ms": step_ms, "library": library}, target, turns)
        for step_ms, target in ((50, 0.985), (5, 0.95))
    ]


def measure_cpu_bound(bench: Bench) -> list[bool]:
    workload = _sized(bench, {"width": 128, "repeats": 40, "linked": True}, step_ms=50)
    # Its speed follows the machine's, so it needs more turns.
    return [_race(bench, "dense", workload, 0.92, 2 * TURNS_PER_ROUND * bench.rounds)]
