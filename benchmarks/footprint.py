"""Peak memory of the driver, its MLflow courier and the largest actor, at ten times the steps and the corpus."""

from collections import defaultdict
from pathlib import Path

import numpy as np
import psutil

from benchmarks.figures import Samples, compare, judge
from benchmarks.jobs import Bench, Run, dense_job, wait_for

STEPS = 500
CORPUS_BYTES = 50 * 10**6
MOST_GROWTH = 1.05
MOST_ACTOR_MB = 150


def _peak_mb(process: psutil.Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024 / 10**6


def _resident_mb(run: Run, step: int) -> dict[str, float]:
    """Up to that step. Pages of Ray's object store count once a process has touched them."""
    wait_for(lambda: len(run.events.named("step")) >= step)
    # An actor is the parent of its runtime's fork server.
    actors = [psutil.Process(event["pid"]).parents()[1] for event in run.events.named("runtime_started")]
    driver = psutil.Process(run.process.pid)
    processes = {"the driver": [driver], "its courier": driver.children(), "an actor": actors}
    return {who: max(map(_peak_mb, own)) for who, own in processes.items()}


def _write_corpus(path: Path, num_bytes: int) -> Path:
    rng = np.random.default_rng(0)
    with path.open("wb") as file:
        for _ in range(num_bytes // 10**6):
            file.write(rng.integers(ord("a"), ord("z"), 10**6, np.uint8).tobytes())
    return path


def measure(bench: Bench) -> list[bool]:
    samples: dict[tuple[str, str], Samples] = defaultdict(lambda: {"ten times": [], "once": []})

    def add(what: str, how_much: str, by_process: dict[str, float]) -> None:
        for who, megabytes in by_process.items():
            samples[who, what][how_much].append(megabytes)

    for _ in range(bench.rounds):
        job = dense_job({"width": 64, "repeats": 1, "linked": False})
        run = bench.pipeline(*job, f"train.steps={11 * STEPS}", f"checkpoint.every={STEPS // 2}")
        add(f"{STEPS} steps", "once", _resident_mb(run, STEPS))
        add(f"{STEPS} steps", "ten times", _resident_mb(run, 10 * STEPS))
        run.finish()
        for how_much, factor in (("once", 1), ("ten times", 10)):
            corpus = _write_corpus(bench.scratch / "corpus.txt", factor * CORPUS_BYTES)
            run = bench.pipeline(f"data.path={corpus}", "train.steps=5")
            add(f"a corpus of {CORPUS_BYTES // 10**6} MB", how_much, _resident_mb(run, 1))
            run.finish()
    met = [
        compare(f"Memory of {who} with {what}, MB", own, at_most=MOST_GROWTH) for (who, what), own in samples.items()
    ]
    largest = max(max(values) for (who, _), own in samples.items() if who == "an actor" for values in own.values())
    return [*met, judge("the largest actor, MB:", largest, at_most=MOST_ACTOR_MB)]
