"""Peak memory of the driver, its MLflow uploader and the largest actor, at ten times the steps and the corpus."""

import json
from collections import defaultdict
from pathlib import Path

import numpy as np
import psutil

from benchmarks.figures import Samples, compare, judge
from benchmarks.jobs import Bench, Run, job_of, wait_for

STEPS = 1000
CORPUS_BYTES = 50 * 10**6
MAX_GROWTH = 1.05
MAX_ACTOR_MB = 150


def peak_mb(process: psutil.Process) -> float:
    """0 for one that has ended."""
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int((status.partition("VmHWM:")[2] or "0").split()[0]) * 1024 / 10**6


def _resident_mb(run: Run, step: int) -> dict[str, float]:
    """Up to that step. Pages of Ray's object store count once a process has touched them."""
    wait_for(lambda: len(run.events.named("step")) >= step)
    # The uploader has done its imports once it has a run.
    wait_for(lambda: json.loads((run.folder / "launches/1/mlflow.json").read_text())["run_id"])
    # An actor is the parent of its runtime's fork server.
    actors = [psutil.Process(event["pid"]).parents()[1] for event in run.events.named("runtime_started")]
    driver = psutil.Process(run.process.pid)
    processes = {"the driver": [driver], "its uploader": driver.children(), "an actor": actors}
    return {who: max(map(peak_mb, own)) for who, own in processes.items()}


def _write_corpus(path: Path, num_bytes: int) -> Path:
    """New text each time, so that no run finds it prepared."""
    rng = np.random.default_rng()
    with path.open("wb") as file:
        for _ in range(num_bytes // 10**6):
            file.write(rng.integers(ord("a"), ord("z"), 10**6, np.uint8).tobytes())
    return path


def measure(bench: Bench) -> list[bool]:
    samples: dict[tuple[str, str], Samples] = defaultdict(lambda: {"ten times": [], "once": []})

    def add(what: str, how_much: str, by_process: dict[str, float]) -> None:
        for who, megabytes in by_process.items():
            samples[who, what][how_much].append(megabytes)

    def train(corpus_bytes: int, steps: int) -> Run:
        corpus = _write_corpus(bench.scratch / "corpus.txt", corpus_bytes)
        job = (*job_of("dense", width=64, repeats=1, linked=False), "+workload._corpus_.seq_len=64")
        return bench.pipeline(*job, f"data.path={corpus}", f"train.steps={steps}", f"checkpoint.every={STEPS // 2}")

    more_steps, more_text = f"{STEPS} steps", f"a corpus of {CORPUS_BYTES // 10**6} MB"
    for _ in range(bench.rounds):
        run = train(CORPUS_BYTES, 11 * STEPS)
        once = _resident_mb(run, STEPS)
        add(more_steps, "once", once)
        add(more_text, "once", once)
        add(more_steps, "ten times", _resident_mb(run, 10 * STEPS))
        run.finish()
        run = train(10 * CORPUS_BYTES, 2 * STEPS)
        add(more_text, "ten times", _resident_mb(run, STEPS))
        run.finish()
    met = [compare(f"Memory of {who} with {what}, MB", own, at_most=MAX_GROWTH) for (who, what), own in samples.items()]
    largest = max(max(values) for (who, _), own in samples.items() if who == "an actor" for values in own.values())
    return [*met, judge("the largest actor, MB:", largest, at_most=MAX_ACTOR_MB)]
