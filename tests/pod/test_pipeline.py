"""The main job, as users run it."""

import os
import pty
import re
import shutil
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from pipelines.serving.pyfunc import load
from pipelines.serving.request import Request
from tests.greedy import checkpoints_own
from tests.pod.commands import EXAMPLE
from tpu_ray import GangError, read_checkpoint
from tpu_ray.checkpoint.sharing import prove_shared
from tpu_ray.deploy.connect import joined
from tpu_ray.gang.actors import probe
from tpu_ray.gang.controller import GangController
from tpu_ray.gang.observer import Observer
from tpu_ray.gang.spec import GangSpec
from tpu_ray.slices.shape import resolve_slice

STEPS = 14


@pytest.fixture(scope="module")
def main_job(new_user, v4_32):
    user = new_user()
    return user, user.pipeline("+slice=v4-32", f"cluster={v4_32}", f"train.steps={STEPS}").finish()


def test_the_main_job_learns_real_text(main_job):
    _, run = main_job
    summary = run.summary
    expected = {"status": "finished", "slice": "v4-32", "emulated": True, "hosts": 4, "devices": 16, "steps": STEPS}
    assert {key: summary[key] for key in expected} == expected
    assert (summary["restarts"], summary["diagnosis"], summary["findings"]) == (0, None, [])
    assert summary["eval"]["loss"] < summary["unigram_entropy"]
    assert sorted(event["rank"] for event in run.events("runtime_started")) == [0, 1, 2, 3]


def test_the_terminal_gets_a_line_per_stage_and_the_log_gets_the_rest(main_job):
    _, run = main_job
    stages = ["preflight", "init", "memory", "train", "evaluate", "register"]
    assert re.findall(r"^\[(\w+)\] ", run.stdout, re.M) == stages
    assert "mlflow ui --backend-store-uri" in run.stdout
    assert len(re.findall(r"^\d +cpu:\d .* 30.75 GiB$", run.stdout, re.M)) == 16
    assert run.stderr == ""
    assert not re.search(r"Gloo|\x1b", run.stdout)
    assert "[Gloo]" in (run.folder / "run.log").read_text()


def test_mlflow_has_the_whole_run(main_job):
    user, run = main_job
    client, run_id = user.mlflow(), run.summary["mlflow_run_id"]
    stored = client.get_run(run_id)
    assert stored.info.status == "FINISHED"
    assert (stored.data.params["model.width"], stored.data.params["train.batch_size"]) == ("64", "32")
    assert (stored.data.tags["slice"], stored.data.tags["emulated"]) == ("v4-32", "true")
    assert stored.data.tags["version.jax"]
    assert [(point.step, point.value) for point in client.get_metric_history(run_id, "train/loss")] == run.losses
    for name in ("train/tokens_per_s", "train/step_time_s", "memory/host3/device3_bytes", "stage/init_s", "eval/loss"):
        assert stored.data.metrics[name] > 0
    artifacts = {artifact.path for artifact in client.list_artifacts(run_id)}
    assert {"run.log", "summary.json", "variables.txt", "memory.txt", "memory.png", ".hydra"} <= artifacts


def test_the_registered_model_is_the_checkpoints(main_job):
    user, run = main_job
    assert re.fullmatch(r"models:/jax_lm/\d+", run.summary["model_uri"])
    version = user.mlflow().get_model_version(*run.summary["model_uri"].split("/")[1:])
    assert version.run_id == run.summary["mlflow_run_id"]
    model, prompts = load(Path(run.summary["model"])), ["im", "def f(", "# T"]
    assert [model.generate(Request(prompt, 3)).text for prompt in prompts] == checkpoints_own(run, prompts, 3)


def test_one_host_with_sharded_state_gives_the_same_losses(main_job, user, v4_8):
    overrides = ("slice=V4-8", f"cluster={v4_8}", f"train.steps={STEPS}", "train.sharding=fsdp", "train.eval_batches=0")
    alone = user.pipeline(*overrides).finish()
    np.testing.assert_allclose(alone.losses, main_job[1].losses, rtol=0, atol=1e-4)
    held = [run.events("memory")[-1]["metrics"]["memory/fullest_device_bytes"] for run in (alone, main_job[1])]
    assert held[0] < held[1] / 2


def test_the_documented_example_with_a_users_stage_in_a_sweep_that_leaks_no_secret(
    user, two_v4_16, server, server_folder
):
    shutil.copytree(EXAMPLE, user.folder, dirs_exist_ok=True)
    (user.folder / "mine.py").write_text(
        "import os\n"
        "def leak(job):\n"
        "    job.gang.run(lambda: print(os.environ['HF_TOKEN'], os.environ['FROM_FILE']))\n"
        "    job.log_metrics({'mine/hosts': job.gang.num_hosts})\n"
        "    return job.config.extra['word']  # s3cret-in-yaml\n"
    )
    (user.folder / "conf/private").mkdir()
    (user.folder / "conf/private/keys.yaml").write_text(
        "# @package _global_\nruntime: {env: {FROM_FILE: s3cret-in-yaml}}"
    )
    uri = server.replace("://", "://me:s3cret-password@")
    sweep = user.python(
        *("-m", "pipelines.run", "--config-dir", "conf", "--multirun", "workload=spirals", "+slice=v4-16"),
        *(
            f"cluster={two_v4_16}",
            "pipeline.stages=[mine.leak,train,evaluate]",
            "extra.word=hello",
            "+private=keys",
        ),
        *("runtime.env.HF_TOKEN=s3cret(token)", f"mlflow.tracking_uri={uri}", "hydra.sweep.dir=sweep"),
        *("mlflow.experiment=sweep", "train.seed=1,2", "checkpoint.dir=saved"),
    ).finish()
    client = user.mlflow(server)
    runs = client.search_runs([client.get_experiment_by_name("sweep").experiment_id])
    assert sorted(run.data.params["train.seed"] for run in runs) == ["1", "2"]
    assert all(run.data.metrics["eval/loss"] < 0.3 and run.data.metrics["mine/hosts"] == 2 for run in runs)
    trained = [read_checkpoint(user.folder / f"saved/job-{job}")["params"]["in"] for job in (0, 1)]
    assert (trained[0] != trained[1]).all()
    assert (user.folder / "sweep/1/launches/1/files/code/mine.py").read_text().endswith("# ***\n")
    assert sweep.stdout.count("[mine.leak] hello") == 2
    assert "[hosts 0-1] *** ***" in (user.folder / "sweep/0/run.log").read_text()
    written = [path for root in (user.folder / "sweep", server_folder) for path in root.rglob("*") if path.is_file()]
    assert any(path.name == "config.yaml" for path in written)
    assert not [path for path in written if b"s3cret" in path.read_bytes()]
    assert "s3cret" not in sweep.output


def test_the_docs_show_that_very_example():
    page = (EXAMPLE.parents[1] / "guides/train_a_model.md").read_text()
    assert (EXAMPLE / "spirals.py").read_text() in page
    assert (EXAMPLE / "conf/workload/spirals.yaml").read_text() in page


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to give the driver a disk that the hosts cannot see")
def test_a_terminal_gets_a_bar_and_hosts_that_share_no_folder_still_deliver_weights(user, two_v4_16):
    shutil.copytree(EXAMPLE, user.folder, dirs_exist_ok=True)
    overrides = ["workload=spirals", "slice=v4-16", f"cluster={two_v4_16}", "train.sharding=fsdp", "workload.width=512"]
    job = [sys.executable, "-m", "pipelines.run", "--config-dir", "conf", *overrides, "hydra.run.dir=disk/run"]
    own_disk = 'mkdir disk && mount -t tmpfs none disk && "$@" && cp -r disk/run .'
    command = ["unshare", "--mount", "sh", "-c", own_disk, "sh", *job]
    ours, theirs = pty.openpty()
    env = os.environ | user.env | {"TERM": "xterm", "COLUMNS": "120"}
    with subprocess.Popen(command, cwd=user.folder, env=env, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        screen = b""
        try:
            while chunk := os.read(ours, 2**16):
                screen += chunk
        except OSError:  # How Linux reports that the other end has closed.
            pass
    assert process.returncode == 0, screen.decode()
    assert re.search(r"━.*step \d+/40, loss \d", screen.decode())
    assert screen.count(b"can't resume") == 1
    assert b"skipped: nothing to register" in screen
    weights = np.load(user.folder / "run/weights.npz")
    assert {name: weights[name].shape for name in weights} == {"params/in": (3, 512), "params/out": (512, 3)}
    assert all(np.all(np.isfinite(array) & (array != 0)) for array in weights.values())


def test_a_checkpoint_folder_that_hosts_do_not_share_is_found_in_preflight(user, two_v4_16):
    run = user.small_job("slice=v4-16", f"cluster={two_v4_16}", "checkpoint.dir=/proc/self/cwd/saved").finish(1)
    assert (run.summary["diagnosis"]["cause"], run.summary["diagnosis"]["hosts"]) == ("storage_not_shared", [1])
    assert not run.events("runtime_started")
    assert user.mlflow().get_run(run.summary["mlflow_run_id"]).info.status == "FAILED"


def test_a_host_that_cannot_write_checkpoints_is_named_and_the_others_leave_no_mark(two_v4_16, tmp_path):
    with joined(two_v4_16), closing(GangController(GangSpec(resolve_slice("v4-16"), None), Observer())) as controller:
        controller.reserve()
        # One path, which leads into another folder on each host.
        homes = [tmp_path / "0", tmp_path / "1"]
        for home in homes:
            home.mkdir()
        (homes[1] / "saved").write_text("a file is in the way")
        controller.hosts.ask_all(lambda rank, actor: probe(actor, os.chdir, homes[rank]))
        with pytest.raises(GangError, match="can't be written") as refusal:
            prove_shared(controller, "/proc/self/cwd/saved")
    assert (refusal.value.diagnosis.cause, refusal.value.diagnosis.hosts) == ("storage_not_shared", [1])
    assert list((homes[0] / "saved").iterdir()) == []


def test_fit_needs_no_cluster_and_a_job_that_does_not_fit_exits_1(user, compiler_env):
    user.env |= compiler_env
    shutil.copytree(EXAMPLE, user.folder, dirs_exist_ok=True)
    job = ("--config-dir", "conf", "workload=spirals", "+slice=v5e-16", "pipeline=fit", "cluster=127.0.0.1:9")
    small, huge = user.pipeline(*job), user.pipeline(*job, f"workload.width={2**28}")
    fit = small.finish().summary["fit"]
    assert fit["fits"]
    assert 0 < fit["bytes_needed"] < fit["bytes_limit"]
    assert "Optimizer state" in small.stdout
    assert small.stdout.count("fits on v5e-16") == 1
    summary = huge.finish(1).summary
    assert (summary["fit"]["fits"], summary["diagnosis"]["cause"]) == (False, "hbm_exhausted")
    assert summary["fit"]["bytes_needed"] > summary["fit"]["bytes_limit"]


def test_fits_searches_are_reported_and_without_the_compiler_it_exits_2(user, compiler_env, tmp_path):
    (user.folder / "ballast.py").write_text("from tests.unit.test_fit import Ballast")
    ballast = ("workload._target_=ballast.Ballast", "~workload.learning_rate", "+workload.state_gib=40")
    job = (*ballast, "+workload.row_gib=3", "slice=v4-8", "pipeline=fit", "train.sharding=fsdp", "train.batch_size=4")
    by_batch, by_slice = (user.small_job(*job, f"fit.search={kind}", env=compiler_env) for kind in ("batch", "slice"))
    assert by_batch.finish().summary["largest_batch"] == 24
    assert "A batch of 24 fits on v4-8" in by_batch.stdout
    smallest = {name: fit and fit["slice"] for name, fit in by_slice.finish().summary["smallest_slices"].items()}
    assert smallest.items() >= {"v2": None, "v4": "v4-8", "v5e": "v5e-4", "tpu7x": "tpu7x-2"}.items()
    assert "v2: no slice fits this batch." in by_slice.stdout

    (tmp_path / "libtpu.py").write_text("raise ModuleNotFoundError(\"No module named 'libtpu'\")")
    assert 'pip install ".[fit]"' in user.small_job(*job, env={"PYTHONPATH": str(tmp_path)}).finish(2).stderr
