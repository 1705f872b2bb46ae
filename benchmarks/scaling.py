"""The driver's CPU time for a call, a preflight and an idle second, at 4 and at 32 hosts, with no framework."""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import closing
from statistics import median

import tpu_ray
from benchmarks.calls import fan_out, plain_actors
from benchmarks.figures import Samples, judge, show
from benchmarks.jobs import Bench
from tpu_ray.gang.controller import GangController
from tpu_ray.gang.observer import Observer
from tpu_ray.gang.preflight import run_preflight
from tpu_ray.gang.spec import GangSpec
from tpu_ray.slices.shape import resolve_slice

SHAPE, SLICES = resolve_slice("v4-32"), (1, 8)
MAX_GROWTH_PER_HOST = 1
# It has no target, and shows how much of the growth is Ray's and this machine's.
CONTROL = "a fan-out to plain actors"


def _cpu_ms(work: Callable[[], object], times: int) -> float:
    began = time.process_time()
    for _ in range(times):
        work()
    return 1000 * (time.process_time() - began) / times


def _costs(num_slices: int, rounds: int) -> Samples:
    with closing(GangController(GangSpec(SHAPE, None, num_slices=num_slices), Observer())) as controller:
        controller.reserve()
        controller.check()
        preflights = [_cpu_ms(lambda: run_preflight(controller.hosts, controller.spec), 8) for _ in range(rounds)]
        controller.start()
        costs = {
            "a preflight": preflights,
            "an empty call": [_cpu_ms(lambda: controller.submit(int).result(), 100) for _ in range(rounds)],
            "an idle second": [_cpu_ms(lambda: time.sleep(1), 2) for _ in range(rounds)],
        }
    with plain_actors(num_slices * SHAPE.hosts) as actors:
        fan_out(actors)
        return costs | {CONTROL: [_cpu_ms(lambda: fan_out(actors), 100) for _ in range(rounds)]}


def measure(bench: Bench) -> list[bool]:
    samples: dict[str, Samples] = defaultdict(lambda: defaultdict(list))
    # Both sizes share one pod, since its nodes' load on this machine also slows the driver.
    with tpu_ray.emulate(SHAPE.name, SLICES[-1], dashboard=False):
        # The small gang comes before the large one and after it, so that a machine that drifts favours neither.
        for num_slices in (*SLICES, SLICES[0]):
            for what, values in _costs(num_slices, bench.rounds).items():
                samples[what][f"{num_slices * SHAPE.hosts} hosts"] += values
    met = []
    for what, by_size in samples.items():
        show(f"The driver's CPU time for {what}, ms", by_size)
        smallest, *_, largest = map(median, by_size.values())
        growth = largest / smallest * SLICES[0] / SLICES[-1]
        if what == CONTROL:
            judge("time per host, at 32 against 4 hosts:", growth)
        else:
            met.append(judge("time per host, at 32 against 4 hosts:", growth, at_most=MAX_GROWTH_PER_HOST))
    return met
