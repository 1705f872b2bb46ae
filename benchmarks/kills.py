"""What kills cost: the steps that are repeated without any folder, and the share of steps kept beside JaxTrainer."""

import time
from functools import partial
from itertools import cycle
from statistics import fmean
from typing import Any

import tpu_ray
from benchmarks.figures import judge, show
from benchmarks.jobs import Bench, Run, wait_for
from benchmarks.regression import Regression
from pipelines.data.prepare import prepare_corpus

HOSTS = 4
KILL_EVERY_S = 60
SAVE_EVERY = 20
# So that a machine that drifts favours neither.
KILLED_IN_A_ROUND = (False, True, True, False)
# They fall at different points between two snapshots.
KILLED_STEPS = range(101, 800, 101)


def _repeated_s() -> list[bool]:
    workload, config = (
        partial(Regression, state_mib=1),
        partial(tpu_ray.TrainConfig, steps=KILLED_STEPS.stop, batch_size=32),
    )
    faults = [f"kill:host{step % HOSTS}:step{step}" for step in KILLED_STEPS]
    step_s, restored = {}, []

    def note(event: str, **fields: Any) -> None:
        if event == "step":
            step_s[fields["step"]] = fields["metrics"]["train/step_time_s"]
        elif event == "restart":
            restored.append(0)
        elif event == "restored":
            restored[-1] = fields["step"]

    with tpu_ray.reserve("v4-32") as gang:
        undisturbed = tpu_ray.train(gang, workload, config(sharding="fsdp"))
        with gang._controller.observer.listening(note):
            result = tpu_ray.train(gang, workload, config(sharding="fsdp", fault=faults))
    lost = zip(restored, KILLED_STEPS, strict=True)
    repeated_s = [sum(step_s[step] for step in range(kept + 1, killed)) for kept, killed in lost]
    show("Steps that a kill repeats when there is no folder, s", {"tpu_ray": repeated_s})
    is_same = (result.losses, result.state_digest) == (undisturbed.losses, undisturbed.state_digest)
    print(f"  the same losses and weights as an undisturbed run: {is_same}")
    return [is_same, judge("the most", max(repeated_s), at_most=2)]


def _share_kept(name: str, run: Run, rounds: int) -> float:
    """A period's gain is how much further the run stands at its end, so repeated steps gain nothing."""

    def position() -> int:
        return max(run.events.named("step"), key=lambda event: event["time"])["step"]

    def seconds_to_a_new_step(killed_at: float) -> float:
        restarted_at = min(event["time"] for event in run.events.named("runtime_started") if event["time"] > killed_at)
        steps = run.events.named("step")
        reached = max(event["step"] for event in steps if event["time"] < restarted_at)
        return min((event["time"] for event in steps if event["step"] > reached), default=time.time()) - killed_at

    set_back_s = []
    gains, victims = {False: list[float](), True: list[float]()}, cycle(range(HOSTS))
    try:
        wait_for(lambda: len(run.events.named("step")) > 1.5 * SAVE_EVERY)
        for is_killed in KILLED_IN_A_ROUND * rounds:
            before, began_at = position(), time.time()
            if is_killed:
                run.runtimes()[next(victims)].kill()
            time.sleep(KILL_EVERY_S)
            gains[is_killed].append(position() - before)
            set_back_s += [seconds_to_a_new_step(began_at)] if is_killed else []
        if run.process.poll() is not None:
            run.finish()
    finally:
        run.process.terminate()
        run.process.wait()
    show(f"{name}: steps gained in {KILL_EVERY_S} s", {"undisturbed": gains[False], "with a kill": gains[True]})
    show(f"{name}: from a kill to the first step that is no repeat, s", {name: set_back_s})
    return fmean(gains[True]) / fmean(gains[False])


def measure(bench: Bench) -> list[bool]:
    met, endless = _repeated_s(), 1_000_000
    prepare_corpus(None, min_tokens=2)
    ours = bench.pipeline(f"train.steps={endless}", f"checkpoint.every={SAVE_EVERY}")
    met.append(judge("share kept", _share_kept("tpu_ray", ours, bench.rounds), at_least=0.93))
    judge("share kept", _share_kept("JaxTrainer", bench.jax_trainer(endless, SAVE_EVERY), bench.rounds))
    return met
