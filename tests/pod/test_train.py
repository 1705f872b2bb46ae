"""`tpu_ray.train` with JAX, from a program of the user's own."""

import shutil
import signal
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import tpu_ray
from tests.pod.commands import EXAMPLE, TEST_WORKLOADS
from tests.pod.test_recovery import Gate
from tests.threads.jobs import saved_steps
from tpu_ray.cluster.local import registry
from tpu_ray.deploy.connect import joined

STEPS = 24
config = partial(tpu_ray.TrainConfig, steps=STEPS, batch_size=32, sharding="fsdp")
PROGRAM = f"""
import sys
from functools import partial
import ray, tpu_ray
from quirky import Quirky

ray.init()
with tpu_ray.reserve("v4-16", env=dict(word.removeprefix("runtime.env.").split("=") for word in sys.argv[1:])) as gang:
    config = tpu_ray.TrainConfig(steps={STEPS}, batch_size=32, sharding="fsdp", checkpoint_dir="saved", eval_every=8)
    tpu_ray.train(gang, partial(Quirky, learning_rate=0.05), config)
    print("finished")
"""


def quirky(**arguments):
    from tests.pod.workloads.quirky import Quirky

    return partial(Quirky, learning_rate=0.05, **arguments)


@contextmanager
def events_of(gang):
    events = defaultdict(list)
    with gang._controller.observer.listening(lambda name, **fields: events[name].append(fields)):
        yield events


@pytest.fixture(scope="module")
def shared_gang(two_v4_16):
    with joined(two_v4_16), tpu_ray.reserve("v4-16") as gang:
        yield gang


@pytest.fixture(scope="module")
def undisturbed(shared_gang):
    return tpu_ray.train(shared_gang, quirky(), config())


def test_the_documented_program_and_the_pipeline_give_the_same_bits(user, two_v4_16):
    shutil.copytree(EXAMPLE, user.folder, dirs_exist_ok=True)
    assert (EXAMPLE / "train.py").read_text() in (EXAMPLE.parents[1] / "training.md").read_text()
    printed = user.python("train.py").finish().stdout.splitlines()[-1].split()
    job = ("--config-dir", "conf", "workload=spirals", "slice=v4-16", f"cluster={two_v4_16}")
    summary = user.pipeline(*job, "pipeline.stages=[train,evaluate]").finish().summary
    assert printed == [str(summary["loss"]), str(summary["eval"]["loss"]), summary["state_digest"]]
    assert saved_steps(user.folder / "checkpoints") == [20, 40]


def test_an_outage_and_a_kill_change_no_bit_and_leave_the_devices_free(gang, undisturbed, tmp_path):
    (outage := tmp_path / "outage").touch()
    saving = config(checkpoint_dir=tmp_path / "saved", checkpoint_every=4, backoff_s=0.1, fault="kill:host0:step14")
    with events_of(gang) as events:
        result = tpu_ray.train(gang, quirky(outage=str(outage)), saving)
    causes = [(event["diagnosis"]["cause"], event["diagnosis"]["hosts"]) for event in events["restart"]]
    assert (causes, result.restarts) == ([("storage_error", [1]), ("host_crashed", [0])], 2)
    assert (result.losses, result.state_digest) == (undisturbed.losses, undisturbed.state_digest)
    assert [reading.bytes_used for reading in gang.memory()] == [0] * 8


def test_a_workload_exports_its_sharded_state(gang, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(TEST_WORKLOADS)
    from exporting import Exporting

    tpu_ray.train(gang, partial(Exporting, learning_rate=0.05), config(steps=2, output_dir=tmp_path))
    state = np.load(tmp_path / "model/nested/state.npz")
    assert state["n"] == 2
    assert len(np.unique(state["w"], axis=0)) == 64


def test_sigterm_saves_and_then_ends_the_program_and_another_goes_on(gang, undisturbed, user, two_v4_16):
    shutil.copy(TEST_WORKLOADS / "quirky.py", user.folder)
    gate, folder = Gate(user, 6), user.folder / "saved"
    variables = registry.client_variables(registry.pods()[two_v4_16], two_v4_16)
    program = user.python("-c", PROGRAM, *gate.overrides, "EVALUATES=1", env={k: v for k, v in variables.items() if v})
    program.wait_for(gate.is_reached)
    program.process.terminate()
    gate.open()
    # Ray's handler exits with the signal's number.
    assert "finished" not in program.finish(signal.SIGTERM).stdout
    assert "Press Ctrl-C again to exit at once.\n" in program.stderr
    [step] = saved_steps(folder)
    assert 6 <= step <= 8

    # The class has another module's name here.
    resuming = config(checkpoint_dir=folder, resume=True, resume_allow=["workload._target_"])
    assert tpu_ray.train(gang, quirky(), resuming) == replace(undisturbed, evals={0: {"loss": 0}})
