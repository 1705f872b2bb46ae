"""The peer: the `tiny` model under Ray Train's JaxTrainer on a v4-32, with events like the pipeline's.

It is lent tpu_ray's programs, checkpoints and caches. JAX's own cache would be a handicap: only process 0 writes it,
and on the CPU the others never hit it.
"""

import json
import os
import sys
import time
from pathlib import Path
from typing import Any

import ray
import ray.train
import yaml
from ray.train.v2.jax import JaxTrainer

from pipelines.data.prepare import prepare_corpus
from tpu_ray.core.files import default_cache_dir

MODEL = yaml.safe_load((Path(__file__).parents[1] / "conf/model/tiny.yaml").read_text())


def train(config: dict[str, Any]) -> None:
    import jax

    from pipelines.workloads.jax_lm import JaxLm
    from tpu_ray import Rows
    from tpu_ray.checkpoint.store import CheckpointStore
    from tpu_ray.frameworks.jax.engine import JaxEngine
    from tpu_ray.slices.layout import Layout
    from tpu_ray.training.compile import ProgramCache

    folder, rank = Path(config["folder"]), ray.train.get_context().get_world_rank()

    def emit(event: str, **fields: Any) -> None:
        with (folder / "events.jsonl").open("a") as file:
            file.write(json.dumps({"event": event, "time": time.time(), **fields}) + "\n")

    def batch(step: int) -> Any:
        return workload.batch(Rows(0, step, "train", MODEL["batch_size"], engine.rows))

    emit("runtime_started", rank=rank, pid=os.getpid())
    workload, store = JaxLm(MODEL, config["corpus"]), CheckpointStore(str(folder / "checkpoints"))
    layout = Layout.of(None, False, jax.device_count())
    engine = JaxEngine(workload, layout, jax.devices(), seed=0, batch_size=MODEL["batch_size"])
    if saved := store.steps():
        engine.import_compiled((folder / "executables").read_bytes())
        engine.restore(store.state_location(saved[0]))
    else:
        engine.program("step", batch(1))
        cache, key = ProgramCache(config["cache"]), str(engine.cache_key("step", batch(1)))
        cached = cache.get(key)
        engine.compile("step", batch(1), cached)
        if rank == 0:
            emit("compiled", cached=cached is not None)
            (folder / "executables").write_bytes(engine.export_compiled())
            if entry := engine.cache_entry():
                cache.put(key, entry)
        engine.initialize()
    for step in range(saved[0] + 1 if saved else 1, config["steps"] + 1):
        engine.dispatch("step", batch(step))()
        if rank == 0:
            emit("step", step=step)
        if step % config["save_every"] == 0:
            if rank == 0:
                store.begin(step)
            engine.start_save(store.state_location(step))
            engine.wait_for_save()
            if rank == 0:
                store.commit(step, {}, [], keep=3)


def main(folder: str, steps: int, save_every: int) -> None:
    Path(folder).mkdir()
    config = {"folder": folder, "steps": steps, "save_every": save_every, "cache": f"{default_cache_dir()}/programs"}
    variables = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    ray.init(log_to_driver=False)
    JaxTrainer(
        train,
        train_loop_config={**config, "corpus": prepare_corpus(None, min_tokens=MODEL["seq_len"] + 1)},
        scaling_config=ray.train.ScalingConfig(
            use_tpu=True, num_workers=4, topology="2x2x4", accelerator_type="TPU-V4", resources_per_worker={"TPU": 4}
        ),
        run_config=ray.train.RunConfig(
            storage_path=folder,
            failure_config=ray.train.FailureConfig(max_failures=-1),
            worker_runtime_env={"env_vars": variables},
        ),
    ).fit()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
