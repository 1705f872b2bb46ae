"""From `kill -9` of a runtime to the next finished step: tpu_ray against Ray Train's JaxTrainer, on one emulated v4-32.

Both train the `tiny` model on the same corpus, and save the same Orbax checkpoints every four steps. JaxTrainer runs
twice: with JAX's persistent compile cache, as its docs advise, and with tpu_ray's serialized executables lent to it.
"""

import argparse
import json
import os
import signal
import statistics
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import yaml

import tpu_ray
from benchmarks.jobs import Events, PipelineRun, wait_for
from pipelines.data.prepare import prepare_corpus

SAVE_EVERY = 4
# Long enough after a save for it to be committed, and for the last recovery to be well over.
STEPS_BETWEEN_KILLS = 7
VICTIM = 1
MODEL = yaml.safe_load((Path(__file__).parents[1] / "conf/model/tiny.yaml").read_text())


def time_kills(events: Events, kills: int) -> list[float]:
    times = []
    for _ in range(kills):
        done = len(events.named("step"))
        wait_for(lambda done=done: len(events.named("step")) >= done + STEPS_BETWEEN_KILLS)
        killed_at = time.time()
        os.kill([e["pid"] for e in events.named("runtime_started") if e["rank"] == VICTIM][-1], signal.SIGKILL)
        started_at = wait_for(lambda t=killed_at: [e["time"] for e in events.named("runtime_started") if e["time"] > t])
        steps = wait_for(lambda t=started_at[0]: [e["time"] for e in events.named("step") if e["time"] > t])
        times.append(steps[0] - killed_at)
    return times


def with_tpu_ray(folder: Path, address: str, kills: int) -> list[float]:
    budget = (f"recovery.max_failures={kills}", f"recovery.max_per_slice={kills + 1}")
    job = ("slice=v4-32", f"cluster={address}", "train.steps=100000", f"checkpoint.every={SAVE_EVERY}", *budget)
    run = PipelineRun(folder, *job)
    try:
        return time_kills(run.events, kills)
    finally:
        run.process.send_signal(signal.SIGINT)
        run.process.wait()


def jax_trainer_loop(config: dict[str, Any]) -> None:
    import jax
    import ray.train

    from pipelines.workloads.jax_lm import JaxLm
    from tpu_ray.frameworks.jax.engine import JaxEngine
    from tpu_ray.training.checkpoint_store import CheckpointStore

    folder, rank = Path(config["folder"]), ray.train.get_context().get_world_rank()

    def emit(event: str, **fields: Any) -> None:
        with (folder / "events.jsonl").open("a") as file:
            file.write(json.dumps({"event": event, "time": time.time(), **fields}) + "\n")

    emit("runtime_started", rank=rank, pid=os.getpid())
    if not config["lend_executables"]:
        jax.config.update("jax_compilation_cache_dir", str(folder / "cache"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    workload, store = JaxLm(config["model"], config["corpus"]), CheckpointStore(str(folder / "checkpoints"))
    engine = JaxEngine(workload, seed=0, batch_size=32, sharded=False)

    def batch(step: int) -> Any:
        return workload.batch(tpu_ray.Rows(0, step, "train", 32, engine.rows))

    saved, executables = store.steps(), folder / "executables"
    if saved and executables.exists():
        engine.import_compiled(executables.read_bytes())
    elif saved:
        # Only the step: a restart needs neither the init program nor checksums.
        engine.program("step", batch(1))
        engine._compiled = {key: lowered.compile() for key, lowered in engine._lowered.items()}
    else:
        engine.program("step", batch(1))
        engine.compile("step", batch(1))
        if config["lend_executables"] and rank == 0:
            executables.write_bytes(engine.export_compiled())
    if saved:
        engine.restore(store.state_location(saved[0]))
    else:
        engine.initialize()
    for step in range(saved[0] + 1 if saved else 1, 100_000):
        engine.dispatch("step", batch(step))()
        if rank == 0:
            emit("step", step=step)
        if step % SAVE_EVERY == 0:
            if rank == 0:
                store.begin(step)
            engine.start_save(store.state_location(step))
            engine.wait_for_save()
            if rank == 0:
                store.commit(step, {}, [], keep=3)
        if (folder / "stop").exists() and step >= int((folder / "stop").read_text()):
            return


def with_jax_trainer(folder: Path, kills: int, lend_executables: bool) -> list[float]:
    from ray.train import FailureConfig, RunConfig, ScalingConfig
    from ray.train.v2.jax import JaxTrainer

    folder.mkdir()
    corpus = prepare_corpus(None, min_tokens=MODEL["seq_len"] + 1)
    variables = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    trainer = JaxTrainer(
        jax_trainer_loop,
        train_loop_config={"folder": folder, "model": MODEL, "corpus": corpus, "lend_executables": lend_executables},
        scaling_config=ScalingConfig(
            use_tpu=True, num_workers=4, topology="2x2x4", accelerator_type="TPU-V4", resources_per_worker={"TPU": 4}
        ),
        run_config=RunConfig(
            storage_path=str(folder), failure_config=FailureConfig(kills), worker_runtime_env={"env_vars": variables}
        ),
    )
    fitting = threading.Thread(target=trainer.fit, daemon=True)
    fitting.start()
    events = Events(folder / "events.jsonl")
    times = time_kills(events, kills)
    (folder / "stop.tmp").write_text(str(events.named("step")[-1]["step"] + 3))
    (folder / "stop.tmp").rename(folder / "stop")
    fitting.join()
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=3, help="for each contender in each round")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    # Its controller looks at the workers every two seconds unless told otherwise.
    os.environ["RAY_TRAIN_HEALTH_CHECK_INTERVAL_S"] = "0.1"
    times: dict[str, list[float]] = {"tpu_ray": [], "JaxTrainer, JAX's cache": [], "JaxTrainer, our executables": []}
    with tempfile.TemporaryDirectory() as scratch, tpu_ray.emulate("v4-32", dashboard=False) as pod:
        for turn in range(options.rounds):
            ours, cached, lent = times.values()
            ours += with_tpu_ray(Path(scratch, f"ours{turn}"), pod.address, options.kills)
            cached += with_jax_trainer(Path(scratch, f"cached{turn}"), options.kills, lend_executables=False)
            lent += with_jax_trainer(Path(scratch, f"lent{turn}"), options.kills, lend_executables=True)
    for name, own in times.items():
        median, ratio = statistics.median(own), statistics.median(own) / statistics.median(times["tpu_ray"])
        print(f"{name:<28} median {median:5.2f} s, from {min(own):.2f} to {max(own):.2f}; {ratio:.1f}x tpu_ray's")
    print("Emulated. A real TPU adds its own start-up time to all of these.")


if __name__ == "__main__":
    main()
