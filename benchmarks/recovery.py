"""From `kill -9` of a runtime to the next finished step, against JaxTrainer."""

import os
import signal
import time

from benchmarks.figures import compare, in_turn
from benchmarks.jobs import Bench, Run, wait_for

SAVE_EVERY = 4
# Late enough for the first save to be committed, and early enough for the second not to have begun.
KILL_AFTER = 6
STEPS = 11
VICTIM = 1


def _kill_to_step_s(run: Run) -> float:
    events = run.events
    wait_for(
        lambda: len(events.named("step")) >= KILL_AFTER and (run.folder / "checkpoints/step-4/commit.json").exists()
    )
    killed_at = time.time()
    os.kill(next(event["pid"] for event in events.named("runtime_started") if event["rank"] == VICTIM), signal.SIGKILL)
    run.finish()
    restarted_at = min(event["time"] for event in events.named("runtime_started") if event["time"] > killed_at)
    return min(event["time"] for event in events.named("step") if event["time"] > restarted_at) - killed_at


def measure(bench: Bench) -> list[bool]:
    contenders = {
        "tpu_ray": lambda: _kill_to_step_s(bench.pipeline(f"train.steps={STEPS}", f"checkpoint.every={SAVE_EVERY}")),
        "JaxTrainer": lambda: _kill_to_step_s(bench.jax_trainer(STEPS, SAVE_EVERY)),
    }
    return [compare("Killed runtime to next finished step, s", in_turn(contenders, bench.rounds), at_most=1 / 6)]
