"""Has a released version store the files that later versions are tested on. They are never made again or edited.

    git archive COMMIT | tar -x -C /tmp/release
    PYTHONPATH=/tmp/release python tests/released/make.py /runs/COMMIT

Then move that folder here. Run folders hold their own path, so choose one that says nothing about you.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

SAVED_STEP, LAST_STEP = 30, 33
PROMPTS = ["one h", "all fo", "the sl"]
SMALL_MODEL = {"width": 8, "num_heads": 2, "num_kv_heads": 1, "mlp_width": 16, "num_layers": 1, "seq_len": 16}
JOB = [
    *(f"model.{name}={value}" for name, value in SMALL_MODEL.items()),
    "model.learning_rate=0.05",
    "train.sharding=fsdp",
    "checkpoint.keep=1",
    "pipeline.stages=[train,register]",
]


def store(workload):
    def train(folder, *overrides):
        job = [*JOB, f"workload={workload}", "slice=v4-16", "cluster=emulate", "data.path=corpus.txt", *overrides]
        subprocess.run([sys.executable, "-m", "pipelines.run", *job, f"hydra.run.dir={folder}"], check=True)

    train(workload, f"train.steps={SAVED_STEP}")
    shutil.copytree(workload, "copy")
    train("continued", f"train.steps={LAST_STEP}", "resume=copy")
    events = map(json.loads, Path("continued/events.jsonl").read_text().splitlines())
    losses = [event["metrics"]["train/loss"] for event in events if event["event"] == "step"]
    shutil.rmtree("copy")
    shutil.rmtree("continued")

    import mlflow.pyfunc

    texts = mlflow.pyfunc.load_model(f"{workload}/model").predict(PROMPTS, {"max_new_tokens": 8})
    return {"next_losses": losses, "texts": texts}


def main():
    from surface import public_surface

    folder = Path(sys.argv[1])
    folder.mkdir(parents=True)
    os.chdir(folder)
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", XDG_CACHE_HOME=str(folder / "cache"))
    Path("corpus.txt").write_text("one host waits, and all four wait. the slice is one machine.\n" * 60)
    expected = {workload: store(workload) for workload in ("jax_lm", "torch_lm")}
    Path("expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    Path("surface.txt").write_text("".join(f"{line}\n" for line in sorted(public_surface())))
    for scratch in ("cache", "mlruns", "mlartifacts"):
        shutil.rmtree(scratch, ignore_errors=True)
    for scratch in folder.glob("mlflow.db*"):
        scratch.unlink()


if __name__ == "__main__":
    main()
