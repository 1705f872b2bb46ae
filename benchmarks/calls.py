"""An empty gang call, against a fan-out to plain Ray actors on the same hosts."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

import tpu_ray
from benchmarks.figures import compare, in_turn
from benchmarks.jobs import Bench

CALLS = 500


@ray.remote(num_cpus=0)
class Plain:
    def nothing(self) -> None:
        pass


@contextmanager
def plain_actors(count: int) -> Iterator[list[Any]]:
    """One on each of this many hosts."""
    hosts = [node["NodeID"] for node in ray.nodes() if node["Resources"].get("TPU")][:count]
    actors = [Plain.options(scheduling_strategy=NodeAffinitySchedulingStrategy(id, False)).remote() for id in hosts]
    try:
        yield actors
    finally:
        for actor in actors:
            ray.kill(actor)


def fan_out(actors: list[Any]) -> None:
    ray.get([actor.nothing.remote() for actor in actors])


def _median_ms(call: Callable[[], object]) -> float:
    times = []
    for _ in range(CALLS):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return 1000 * median(times)


def measure(bench: Bench) -> list[bool]:
    with plain_actors(4) as actors, tpu_ray.reserve("v4-32") as gang:
        contenders = {
            "tpu_ray": lambda: _median_ms(lambda: gang.run(lambda: None)),
            "plain actors": lambda: _median_ms(lambda: fan_out(actors)),
        }
        samples = in_turn(contenders, 3 * bench.rounds)
    return [compare("An empty call on four hosts, ms", samples, at_most=2)]
