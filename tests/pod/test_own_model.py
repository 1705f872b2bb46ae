"""The manual's examples of a user's own model and data, run as it shows them."""

import gzip
import json
import re
import shlex
import shutil
import subprocess
import sys
import urllib.request
from collections import Counter
from contextlib import suppress
from functools import partial
from pathlib import Path

import pytest
import ray

import tpu_ray
from tests.pod.commands import REPOSITORY
from tests.waiting import wait_until
from tpu_ray.cluster.local import registry
from tpu_ray.deploy.connect import joined
from tpu_ray.host.probes.network import free_port

DOCS = REPOSITORY / "docs"
PAGE = (DOCS / "nnx.md").read_text()


def commands_in(page):
    """The overrides of each `python -m pipelines.run`."""
    lines = re.findall(r"^python -m pipelines.run (.*)$", page.replace("\\\n", ""), re.M)
    return [shlex.split(line) for line in lines]


@pytest.fixture(scope="module")
def example(new_user, two_v4_16):
    """The page's first run, which rehearses a failure; its resume; and one that nothing disturbs."""
    user = new_user()
    shutil.copytree(DOCS / "examples/nnx", user.folder, dirs_exist_ok=True)
    git = "git init -q . && git add . && git -c user.name=test -c user.email=test@localhost commit -qm first"
    subprocess.run(git, shell=True, check=True, cwd=user.folder)
    first, resumed = commands_in(PAGE)

    def run(overrides, *others, folder):
        return user.python(
            "-m", "pipelines.run", *overrides, f"cluster={two_v4_16}", *others, run_dir=user.folder / folder
        )

    plain = [word for word in resumed if not word.startswith(("resume", "hydra", "train.eval"))]
    undisturbed = run(plain, "hydra.run.dir=plain", "pipeline.stages=[train]", folder="plain")
    return user, run(first, folder="first").finish(), run(resumed, folder="second").finish(), undisturbed.finish()


def test_the_pages_show_those_very_files():
    for page, folder in (("nnx.md", "nnx"), ("input.md", "input")):
        files = [path for path in (DOCS / "examples" / folder).rglob("*") if path.suffix in (".py", ".yaml")]
        assert len(files) == 2
        assert all(path.read_text() in (DOCS / page).read_text() for path in files)


def test_the_nnx_model_learns_and_recovers_and_resumes_to_the_same_bits(example):
    _, first, resumed, undisturbed = example
    expected = dict(undisturbed.losses)
    assert (first.summary["restarts"], [step for step, _ in resumed.losses]) == (1, list(range(31, 41)))
    assert all(loss == expected[step] for step, loss in first.losses + resumed.losses)
    assert resumed.summary["state_digest"] == undisturbed.summary["state_digest"]
    assert first.summary["findings"] == resumed.summary["findings"] == []
    assert resumed.summary["eval"]["scores/accuracy"] > 0.75
    assert re.search(r"^model/up/kernel and 2 alike +\[32, 256\] +\(fsdp, tensor\)", first.stdout, re.M)
    state = tpu_ray.read_checkpoint(resumed.folder)
    assert (state["model"]["up"]["kernel"]["value"].shape, state["optimizer"]["step"]["value"]) == ((32, 256), 40)


def test_mlflow_has_the_evaluations_the_profile_the_code_and_its_commit(example, tmp_path):
    user, _, resumed, _ = example
    client, run_id = user.mlflow(), resumed.summary["mlflow_run_id"]
    for name, steps in (("eval/scores/accuracy", range(0, 41, 10)), ("train/input_wait_s", range(1, 41))):
        assert sorted(point.step for point in client.get_metric_history(run_id, name)) == list(steps)
    tags = client.get_run(run_id).data.tags
    commit = subprocess.check_output(["git", "rev-parse", "HEAD"], cwd=user.folder, text=True).strip()
    assert (tags["mlflow.source.git.commit"], tags["mlflow.source.git.dirty"]) == (commit, "false")
    assert tags["mesh"] == "data=1 x fsdp=4 x tensor=2"
    stored = Path(client.download_artifacts(run_id, "", tmp_path))
    assert {path.name: path.read_bytes() for path in (stored / "code").iterdir()} == {
        "classifier.py": (user.folder / "classifier.py").read_bytes(),
        "sitecustomize.py": (REPOSITORY / "tests/startup/sitecustomize.py").read_bytes(),  # On the suite's PYTHONPATH.
    }
    assert sorted(path.name for path in stored.glob("profile/**/*.pb")) == ["host0.xplane.pb", "host1.xplane.pb"]


def steps_that_xprof_shows(command):
    """For each host. It runs the command as printed, on ports that are free."""
    program, *arguments = shlex.split(command)
    port, ports = (
        free_port("127.0.0.1", None),
        ["--host", "127.0.0.1", "--grpc_port", str(free_port("127.0.0.1", None))],
    )

    def get(route):
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/data/plugin/profile/{route}") as reply:
            return json.loads(gzip.decompress(body) if (body := reply.read())[:2] == b"\x1f\x8b" else body)

    with subprocess.Popen([Path(sys.executable).with_name(program), *arguments, "--port", str(port), *ports]) as server:
        try:
            [run] = wait_until(lambda: get("runs"), 60)
            hosts = sorted(own["hostname"] for own in get(f"hosts?run={run}&tag=trace_viewer"))
            traces = {host: get(f"data?run={run}&tag=trace_viewer&host={host}")["traceEvents"] for host in hosts}
        finally:
            server.kill()
    return {
        host: sorted(int(own["args"]["step_num"]) for own in events if "step_num" in own.get("args", {}))
        for host, events in traces.items()
    }


def test_the_printed_command_opens_both_hosts_traces_in_xprof(example):
    [command] = re.findall(r"^To open the profile: (.*)$", example[1].stdout, re.M)
    assert steps_that_xprof_shows(command) == {"host0": [5, 6, 7], "host1": [5, 6, 7]}


def test_a_new_run_starts_from_the_weights_in_another_runs_folder(example, two_v4_16):
    user, _, resumed, undisturbed = example
    job = ("--config-dir", "conf", "workload=classifier", "slice=v4-16", f"cluster={two_v4_16}", "train.steps=1")
    run = user.pipeline(*job, "train.mesh={fsdp:2,tensor:4}", "train.init_from=second", "train.eval_every=5").finish()
    assert run.events("evaluated")[0]["metrics"]["eval/loss"] == pytest.approx(
        resumed.summary["eval"]["loss"], abs=1e-5
    )
    assert run.losses[0][1] < undisturbed.losses[0][1] / 2
    assert run.summary["mlflow_run_id"] != resumed.summary["mlflow_run_id"]
    assert user.mlflow().get_run(run.summary["mlflow_run_id"]).data.tags["init_from.step"] == "40"


def test_a_spec_that_cannot_work_exits_2(example, two_v4_16):
    job = (
        "--config-dir",
        "conf",
        "workload=classifier",
        "slice=v4-16",
        f"cluster={two_v4_16}",
        "pipeline.stages=[train]",
    )
    run = example[0].pipeline(*job, "train.mesh={fsdp:-1,tensor:2}", "workload.width=255").finish(2)
    assert re.match(r"Error: model/down/kernel, .*length 255, which tensor=2 does not divide.\n$", run.stderr)


def test_data_prepared_with_ray_data_is_shuffled_by_epoch_with_grain(user, two_v4_16, monkeypatch):
    shutil.copytree(DOCS / "examples/input", user.folder, dirs_exist_ok=True)
    variables = registry.client_variables(registry.pods()[two_v4_16], two_v4_16)
    prepared = user.folder / "prepared"
    user.python("prepare.py", REPOSITORY / "LICENSE", prepared, env={k: v for k, v in variables.items() if v}).finish()
    monkeypatch.syspath_prepend(user.folder)
    from bigrams import Bigrams

    lines = [line.strip() for line in (REPOSITORY / "LICENSE").read_text().splitlines()]
    expected, workload = [line[:33].ljust(33) for line in lines if len(line) > 20], Bigrams(prepared)
    rows = [tpu_ray.Rows(0, step, "train", len(expected), tuple(range(len(expected)))) for step in (1, 2)]
    epochs = [[bytes(row.tolist()).decode() for row in workload.batch(own)] for own in rows]
    assert Counter(epochs[0]) == Counter(epochs[1]) == Counter(expected)
    assert epochs[0] != epochs[1]

    with joined(two_v4_16):
        # Ray Data leaves actors that would poll for as long as the pod lasts.
        for actor in ray.util.list_named_actors(all_namespaces=True):
            ray.kill(ray.get_actor(**actor))
        with tpu_ray.reserve("v4-16") as gang:
            config = tpu_ray.TrainConfig(steps=12, batch_size=32)
            losses = tpu_ray.train(gang, partial(Bigrams, prepared), config).losses
    state = workload.init(0)
    for step in (1, 2):
        state, metrics = workload.step(state, workload.batch(tpu_ray.Rows(0, step, "train", 32, tuple(range(32)))))
    assert losses[1] == pytest.approx(float(metrics["loss"]), abs=1e-4)
    assert losses[-1] < losses[0] - 1
