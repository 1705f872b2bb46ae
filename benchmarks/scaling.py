"""The driver's CPU time for a call, a preflight and an idle second, from 4 to 32 hosts with no framework."""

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
from tpu_ray.slices.shape import SliceShape, resolve_slice

SLICES = [resolve_slice(name) for name in ("v4-32", "v4-64", "v4-128", "v4-256")]
MAX_GROWTH_PER_HOST = 1
# It has no target, and shows how much of the growth is Ray's and this machine's.
CONTROL = "a fan-out to plain actors"


def _cpu_ms(work: Callable[[], object], times: int) -> float:
    began = time.process_time()
    for _ in range(times):
        work()
    return 1000 * (time.process_time() - began) / times


def _costs(shape: SliceShape, rounds: int) -> Samples:
    with closing(GangController(GangSpec(shape, None), Observer())) as controller:
        controller.reserve()
        controller.check()
        preflights = [_cpu_ms(lambda: run_preflight(controller.hosts, controller.spec), 8) for _ in range(rounds)]
        controller.start()
        costs = {
            "a preflight": preflights,
            "an empty call": [_cpu_ms(lambda: controller.submit(int).result(), 100) for _ in range(rounds)],
            "an idle second": [_cpu_ms(lambda: time.sleep(1), 2) for _ in range(rounds)],
        }
    with plain_actors() as actors:
        fan_out(actors)
        return costs | {CONTROL: [_cpu_ms(lambda: fan_out(actors), 100) for _ in range(rounds)]}


def measure(bench: Bench) -> list[bool]:
    samples: dict[str, Samples] = defaultdict(lambda: {f"{shape.hosts} hosts": [] for shape in SLICES})
    # The smallest comes before the largest and after it, so that a machine that drifts favours neither.
    for shape in (*SLICES[1:-1], SLICES[0], SLICES[-1], SLICES[0]):
        with tpu_ray.emulate(shape.name, dashboard=False):
            for what, values in _costs(shape, bench.rounds).items():
                samples[what][f"{shape.hosts} hosts"] += values
    met = []
    for what, by_size in samples.items():
        show(f"The driver's CPU time for {what}, ms", by_size)
        smallest, *_, largest = map(median, by_size.values())
        growth = largest / smallest * SLICES[0].hosts / SLICES[-1].hosts
        if what == CONTROL:
            judge("time per host, at 32 against 4 hosts:", growth)
        else:
            met.append(judge("time per host, at 32 against 4 hosts:", growth, at_most=MAX_GROWTH_PER_HOST))
    return met
