"""Steps per second in the pipeline, with watchdog, checks and MLflow on, against four bare JAX processes."""

import json
import math
import subprocess
import sys
from functools import partial
from typing import Any

from benchmarks.figures import compare, in_turn
from benchmarks.jobs import Bench, dense_job
from tpu_ray.host.probes.network import free_port

# Sized for two cores: the workload, the steps to warm up, the last step, and the target. Both counts are multiples of
# train.check_every, where the pipeline has nothing in flight. The warm-up outlasts MLflow's imports, so that it is
# being written to while the steps are timed.
CASES = [
    ({"width": 128, "repeats": 26, "linked": True}, 300, 700, 0.97),
    ({"width": 128, "repeats": 5, "linked": False}, 2000, 4500, None),
]
SHORTEST_JUDGED_MS = 50


def _ours(bench: Bench, losses: list[float], workload: dict[str, Any], warm_up: int, steps: int) -> float:
    run = bench.pipeline(*dense_job(workload), f"train.steps={steps}", f"checkpoint.every={steps}")
    losses.append(run.summary()["loss"])
    finished_at = {event["step"]: event["time"] for event in run.events.named("step")}
    return (steps - warm_up) / (finished_at[steps] - finished_at[warm_up])


def _bare(losses: list[float], *job: Any) -> float:
    coordinator = f"127.0.0.1:{free_port('127.0.0.1')}"
    commands = [[sys.executable, "-m", "benchmarks.bare_jax", json.dumps([i, coordinator, *job])] for i in range(4)]
    # A session each, as runtimes have: Linux may share the CPU out by session.
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, start_new_session=True) for command in commands]
    try:
        printed = [process.communicate()[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    rate, loss = json.loads(printed[0].splitlines()[-1])
    losses.append(loss)
    return float(rate)


def measure(bench: Bench) -> list[bool]:
    met = []
    for *job, target in CASES:
        losses: list[float] = []
        contenders = {"tpu_ray": partial(_ours, bench, losses, *job), "bare JAX": partial(_bare, losses, *job)}
        samples = in_turn(contenders, bench.rounds)
        if not math.isclose(min(losses), max(losses), rel_tol=1e-3):
            raise AssertionError(f"The contenders did not train the same model: their losses are {losses}")
        step_ms = 1000 / max(samples["bare JAX"])
        if target and step_ms < SHORTEST_JUDGED_MS:
            print(f"\nThis machine is too fast: the next target is for steps of {SHORTEST_JUDGED_MS} ms or more.")
            target = None
        met.append(compare(f"Steps per second, at {step_ms:.0f} ms a step", samples, at_least=target))
    return met
