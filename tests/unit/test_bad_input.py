"""Bad usage exits 2 with one message, before any cluster starts."""

import json
import os
import subprocess
import sys
from unittest.mock import patch

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from pipelines import run
from pipelines.overrides import as_hydra_takes_them
from tpu_ray.cli.main import app


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, content in {"empty.txt": b"", "short.txt": b"hi", "binary.txt": bytes(range(256)) * 9}.items():
        (tmp_path / name).write_bytes(content)
    (tmp_path / "my data (1).jsonl").write_text('{"text": "fine"}\n{"text": broken\n')
    (tmp_path / "broken.py").write_text("def (")
    with patch.dict(os.environ, XDG_CACHE_HOME=str(tmp_path / "cache")):
        yield


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("slice=v4-33", "nearest valid names: v4-8, v4-16, v4-32"),
        ("slice=null", "Name a slice"),
        ("train.stepz=3", "no key train.stepz. Did you mean train.steps?"),
        ("+train.stepz=3", "no key train.stepz"),
        ("+model.widht=3", "no key model.widht"),
        ("train.steps=many", "train.steps"),
        ("train.steps=0", "train.steps must be at least 1"),
        ("train.batch_size=20", "does not divide among the 16 devices of v4-32. Use 16 or 32"),
        ("train.sharding=zero", "replicated, fsdp"),
        ("train.mesh={fsdp:3}", "16 devices"),
        ("train.mesh={fsdp:-1,tensor:-1}", "-1"),
        ("train.mesh=fsdp", "'train.mesh={fsdp:-1,tensor:2}'"),
        ("train.eval_every=0", "train.eval_every must be at least 1"),
        ("train.init_from=nowhere", "nowhere, since there is no such folder"),
        ("profile.start=41", "profile.start is 41, after the last step"),
        ("workload=nothing", "jax_lm"),
        ("workload._target_=absent.Model", "no module 'absent'"),
        ("pipeline.stages=[trian]", "no stage 'trian'"),
        ("data.path=absent.txt", "absent.txt"),
        ("data.path=empty.txt", "empty"),
        ("data.path=short.txt", "too short"),
        ("data.path=binary.txt", "binary"),
        ("data.path=my data (1).jsonl", "line 2"),
        ("fault=kill:host9:step1", "hosts are 0 to 3"),
        ("timeouts.init=3", "no timeout called 'init'"),
        ("skip_checks=everything", "no check called"),
        ("resume=auto", "checkpoint.dir"),
        ("resume_allow=model.learning_rate", "set resume too"),
        ("resume_allow=[train.sead]", "Did you mean train.seed?"),
        ("train.max_bad_steps=-1", "at least 0"),
        ("recovery.backoff_s=-1", "recovery.backoff_s must be at least 0"),
        ("recovery.max_failures=-1", "recovery.max_failures must be at least 0"),
        ("checkpoint.every=15 minutes", "checkpoint.every must be a whole number of steps, or a time such as 90s"),
        ("checkpoint.every=0m", "checkpoint.every must be a whole number of steps"),
        ("checkpoint.every=0", "checkpoint.every must be at least 1"),
        ("checkpoint.snapshot_every=true", "checkpoint.snapshot_every must be a whole number of steps, auto or off"),
        ("min_slices=2", "min_slices must be a whole number from 1 to num_slices, 1"),
        ("resume=nowhere", "not the folder of a training run"),
        ("mlflow.tracking_uri=htp://me:hunter22@host", "***"),
        ("memory.probe=1TiB", "can't fit"),
        ("register.name=team/model", "register.name takes"),
        ("pipeline.stages=[init,register]", "needs train before it"),
        ("train.steps=[", "["),
    ],
)
def test_the_pipeline(override, message, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "argv", ["run", "+slice=v4-32", override])
    assert run.main() == 2
    printed = capsys.readouterr()
    assert message in printed.err
    assert (printed.out, printed.err.count("Error: "), "Traceback" in printed.err) == ("", 1, False)
    assert not list(tmp_path.rglob("events.jsonl"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("doctor --slice v4-4", "v4-8"),
        ("doctor --slice v4-8 --framework tensorflow", "no framework called"),
        ("doctor --slice v4-8 --env NAME", "NAME=VALUE"),
        ("doctor --slice v4-8 --cluster 127.0.0.1:9", "No Ray cluster answers"),
        ("doctor --slice v4-4096 --cluster emulate", "Choose a smaller slice"),
        ("memory --slice v4-8 --probe big", "not a size"),
        ("exec --slice v4-8 absent.py", "no script"),
        ("exec --slice v4-8 broken.py", "not valid Python"),
        ("exec --slice v4-8 --framwork jax broken.py", "--framwork is not an option"),
        ("explain absent.log", "Can't read"),
        ("emulate v4-33", "v4-32"),
        ("sync .", "not the folder of a tracked run"),
    ],
)
def test_the_commands(arguments, message):
    result = CliRunner().invoke(app, arguments.split())
    assert result.exit_code == 2
    assert message in result.stderr


@given(st.text(st.characters(exclude_categories=["C"], exclude_characters="$"), min_size=1).map("a{}".format))
def test_any_path_reaches_the_config_as_typed(path):
    [override] = as_hydra_takes_them([f"data.path={path}"])
    assert OverridesParser.create().parse_override(override).value() == path


def test_explain_and_help_load_neither_ray_nor_a_framework():
    code = (
        "import sys; from tpu_ray.cli.main import app\n"
        "app(['--help'], standalone_mode=False); print('---'); app(['explain', '--json'], standalone_mode=False)\n"
        "assert not {'ray', 'jax', 'torch', 'mlflow'} & set(sys.modules)"
    )
    log = "\x1b[36m(Worker pid=7)\x1b[0m open(/dev/vfio/0): Device or resource busy"
    done = subprocess.run([sys.executable, "-c", code], input=log, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout.partition("---\n")[2])["diagnosis"]["cause"] == "device_busy"


@pytest.mark.parametrize("flag", ["-m", "--multirun"])
def test_the_flag_of_a_sweep_may_stand_between_overrides(flag):
    assert as_hydra_takes_them(["+slice=v4-32", flag, "train.seed=1,2"]) == [flag, "+slice=v4-32", "train.seed=1,2"]
