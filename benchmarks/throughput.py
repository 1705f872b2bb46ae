"""Steps per second in the pipeline, with watchdog, checks and MLflow on, against four bare JAX processes."""

import json
import math
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from statistics import fmean, stdev
from typing import Any

import psutil
import ray

from benchmarks.calls import plain_actors
from benchmarks.figures import in_turn, judge, show
from benchmarks.jobs import Bench, Events, dense_job, wait_for
from benchmarks.turns import Contender
from tpu_ray.host.probes.network import free_port
from tpu_ray.tracking.mlflow.cursor import tracked_launches

# The workload, the milliseconds that its step is sized to, the turns in a round, and the target.
CASES = [
    ({"width": 128, "repeats": 40, "linked": True}, 52, 4, 0.97),
    ({"width": 128, "repeats": 8, "linked": False}, 4.5, 1, None),
]
WARM_UP_STEPS = 50
# Seconds to settle, and seconds timed. A long turn takes in two of MLflow's writes, and a check of the state.
LONG_TURN, SHORT_TURN = (2, 10), (0.5, 1.5)
SHORT_TURNS_PER_ROUND = 12


def _warm_loss(events: Events) -> float:
    """Waits for the warm-up's end."""
    [step] = wait_for(lambda: [event for event in events.named("step") if event["step"] == WARM_UP_STEPS])
    return float(step["metrics"]["train/loss"])


@contextmanager
def _ours(bench: Bench, workload: dict[str, Any]) -> Iterator[Contender]:
    run = bench.pipeline(*dense_job(workload), "train.steps=10000000", "checkpoint.every=10000000")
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
def _bare(bench: Bench, workload: dict[str, Any]) -> Iterator[Contender]:
    coordinator, path = f"127.0.0.1:{free_port('127.0.0.1')}", bench.scratch / "bare.jsonl"
    arguments = [json.dumps([index, coordinator, workload, WARM_UP_STEPS, str(path)]) for index in range(4)]
    # A session each, as runtimes have: Linux may share the CPU out by session.
    options = {"stdout": subprocess.DEVNULL, "start_new_session": True}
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
        with _bare(bench, workload) as bare:
            found_ms = 1000 / bare.take_turn(1, 4)
        if step_ms <= found_ms <= 1.2 * step_ms:
            break
        workload = workload | {"repeats": max(1, round(workload["repeats"] * 1.1 * step_ms / found_ms))}
    return workload


def _race(contenders: dict[str, Contender], turns: int, turn: tuple[float, float], target: float | None) -> bool:
    samples = in_turn({name: partial(own.take_turn, *turn) for name, own in contenders.items()}, turns)
    first, last = samples.values()
    show(f"Steps per second, at {1000 / fmean(last):.0f} ms a step", samples)
    for name, contender in contenders.items():
        print(f"  CPU time of {name}: {contender.shares()}")
    ratios = [one / other for one, other in zip(first, last, strict=True)]
    error = f", with a standard error of {stdev(ratios) / math.sqrt(turns):.3f}" if turns > 1 else ""
    return judge(f"mean ratio of neighbouring turns{error}:", fmean(ratios), at_least=target)


def _show_ceiling(bench: Bench, bare: Contender) -> None:
    """Nothing that keeps a Ray actor on each host can do better on this machine."""
    with plain_actors() as actors:
        idle = [psutil.Process(pid) for pid in ray.get([actor.pid.remote() for actor in actors])]
        time.sleep(2)  # Their start is not to count.
        with Contender(bare.runtimes, bare.events, {"actors": idle}).frozen() as beside:
            contenders = {"bare JAX, idle actors": beside, "bare JAX": Contender(bare.runtimes, bare.events)}
            _race(contenders, SHORT_TURNS_PER_ROUND * bench.rounds, SHORT_TURN, None)


def measure(bench: Bench) -> list[bool]:
    met = []
    for unsized, step_ms, turns, target in CASES:
        workload = _sized(bench, unsized, step_ms)
        with _bare(bench, workload) as bare:
            with _ours(bench, workload) as ours:
                if not math.isclose(*(losses := [_warm_loss(own.events) for own in (ours, bare)]), rel_tol=1e-3):
                    raise AssertionError(f"The contenders do not train the same model: their losses are {losses}")
                won = _race({"tpu_ray": ours, "bare JAX": bare}, turns * bench.rounds, LONG_TURN, target)
            if target:
                met.append(won)
                _show_ceiling(bench, bare)
    return met
