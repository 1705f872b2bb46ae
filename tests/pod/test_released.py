"""Run folders that a released version stored go on as that version would have continued them."""

import json
import shutil

import pytest

from tests.released.make import JOB, LAST_STEP
from tests.unit.test_released import RELEASES


# That release read a file called .csv as plain text.
@pytest.mark.parametrize(("workload", "corpus"), [("jax_lm", "a.txt"), ("torch_lm", "a.txt"), ("jax_lm", "a.csv")])
@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_a_released_run_resumes(user, two_v4_16, release, workload, corpus):
    earlier = shutil.copytree(release / workload, user.folder / "earlier")
    shutil.copy(release / "corpus.txt", user.folder / corpus)
    job = (*JOB, f"workload={workload}", f"data.path={corpus}", f"train.steps={LAST_STEP}")
    run = user.pipeline(*job, f"cluster={two_v4_16}", f"resume={earlier}", "register.name=released").finish()
    expected = json.loads((release / "expected.json").read_text())[workload]["next_losses"]
    assert [loss for _, loss in run.losses] == pytest.approx(expected, abs=1e-4)
    assert run.summary["findings"] == []
    assert ("began with data.format=legacy" in run.stderr) == (corpus == "a.csv")
    assert "settings_changed" not in run.summary
    history = user.mlflow().get_metric_history(run.summary["mlflow_run_id"], "train/loss")
    assert sorted(point.step for point in history) == list(range(1, LAST_STEP + 1))
