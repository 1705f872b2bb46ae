"""From the command's start, on a cluster that is ready, to the first finished step, against JaxTrainer."""

import shutil
from collections.abc import Callable
from functools import partial

from benchmarks.figures import Samples, compare, in_turn
from benchmarks.jobs import Bench, Run
from pipelines.data.prepare import prepare_corpus

STEPS = 3


def _first_step_s(run: Run, *, cached: bool) -> float:
    run.finish()
    if run.events.named("compiled")[0]["cached"] != cached:
        raise AssertionError(f"The compile cache should have been {'warm' if cached else 'cold'} for {run.folder}.")
    return run.events.named("step")[0]["time"] - run.started_at


def measure(bench: Bench) -> list[bool]:
    prepare_corpus(None, min_tokens=2)
    starts = {
        "tpu_ray": partial(bench.pipeline, f"train.steps={STEPS}"),
        "JaxTrainer": partial(bench.jax_trainer, STEPS, save_every=STEPS + 1),
    }
    cold: Samples = {name: [] for name in starts}

    def cold_then_warm(name: str, start: Callable[[], Run]) -> float:
        shutil.rmtree(bench.compile_cache, ignore_errors=True)
        cold[name].append(_first_step_s(start(), cached=False))
        return _first_step_s(start(), cached=True)

    warm = in_turn({name: partial(cold_then_warm, name, start) for name, start in starts.items()}, bench.rounds)
    compare("Cluster ready to first finished step with a cold compile cache, s", cold)
    return [compare("The same with warm caches, s", warm, at_most=0.5)]
