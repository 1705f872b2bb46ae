"""Which checkpoint a restore takes."""

from types import SimpleNamespace

import pytest

from tpu_ray.checkpoint.manager import CheckpointManager
from tpu_ray.checkpoint.store import CheckpointStore
from tpu_ray.core.errors import GangError
from tpu_ray.core.messages import StateCheck

SOUND = StateCheck({"w": 1}, frozenset())


@pytest.fixture
def warnings():
    return []


@pytest.fixture
def checkpoints(tmp_path, warnings):
    """Of steps 5 and 10."""
    for step in (5, 10):
        (state := tmp_path / f"step-{step:08d}/state").mkdir(parents=True)
        (state / "arrays").write_text("x")
        CheckpointStore(str(tmp_path)).commit(step, {"checksums": SOUND.checksums}, [], keep=2)
    observer = SimpleNamespace(warning=warnings.append)
    controller = SimpleNamespace(run=lambda _, function, *args, name: [function(*args)], observer=observer)
    return CheckpointManager(controller, str(tmp_path), 5, 2)


def hosts_that_say(problem):
    return SimpleNamespace(run=lambda *_: [None, problem])


def test_however_long_an_outage_lasts_no_checkpoint_is_given_up_for_it(checkpoints, warnings):
    for _ in range(3):
        with pytest.raises(GangError, match="storage_error"):
            checkpoints.restore(hosts_that_say("OSError: [Errno 5] Input/output error"), lambda: SOUND, must=False)
    assert checkpoints.restore(hosts_that_say(None), lambda: SOUND, must=False) == 10
    assert warnings == []


def test_a_checkpoint_that_is_not_finite_is_passed_over(checkpoints, warnings):
    states = iter([StateCheck(SOUND.checksums, frozenset(["w"])), SOUND])
    assert checkpoints.restore(hosts_that_say(None), states.__next__, must=True) == 5
    assert "w has NaN or infinity" in warnings[0].summary
