"""Against JaxTrainer: from the command to the first finished step, and from `kill -9` of a runtime to the next."""

import shutil
from collections.abc import Callable
from functools import partial
from time import time

from benchmarks.figures import Samples, compare, in_turn
from benchmarks.jobs import Bench, Run, wait_for
from pipelines.data.prepare import prepare_corpus

SAVE_EVERY = 4
# Late enough for the first save to be committed, and early enough for the second not to have begun.
KILL_AFTER = 5
STEPS = 11
VICTIM = 1


def _first_step_s(run: Run, *, cached: bool) -> float:
    run.finish()
    if run.events.named("compiled")[0]["cached"] != cached:
        raise AssertionError(f"The compile cache should have been {'warm' if cached else 'cold'} for {run.folder}.")
    return run.events.named("step")[0]["time"] - run.started_at


def _kill_to_step_s(run: Run) -> float:
    events = run.events
    wait_for(lambda: len(events.named("step")) >= KILL_AFTER and any(run.folder.glob("checkpoints/*/commit.json")))
    killed_at = time()
    run.runtimes()[VICTIM].kill()
    run.finish()
    restarted_at = min(event["time"] for event in events.named("runtime_started") if event["time"] > killed_at)
    return min(event["time"] for event in events.named("step") if event["time"] > restarted_at) - killed_at


def measure(bench: Bench) -> list[bool]:
    prepare_corpus(None, min_tokens=2)
    starts: dict[str, Callable[[int], Run]] = {
        "tpu_ray": lambda steps: bench.pipeline(f"train.steps={steps}", f"checkpoint.every={SAVE_EVERY}"),
        "JaxTrainer": lambda steps: bench.jax_trainer(steps, SAVE_EVERY),
    }
    cold: Samples = {name: [] for name in starts}
    killed: Samples = {name: [] for name in starts}

    def cold_then_warm(name: str) -> float:
        shutil.rmtree(bench.compile_cache, ignore_errors=True)
        cold[name].append(_first_step_s(starts[name](2), cached=False))
        run = starts[name](STEPS)
        killed[name].append(_kill_to_step_s(run))
        return _first_step_s(run, cached=True)

    warm = in_turn({name: partial(cold_then_warm, name) for name in starts}, bench.rounds)
    compare("Cluster ready to first finished step with a cold compile cache, s", cold)
    return [
        compare("The same with warm caches, s", warm, at_most=0.5),
        compare("Killed runtime to next finished step, s", killed, at_most=1 / 10),
    ]
