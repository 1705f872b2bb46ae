"""A run whose numbers stop being finite keeps what was good, claims nothing, and can be continued."""

import math
import shlex


def test_too_high_a_rate_stops_the_run_and_the_printed_fix_finishes_it(user, two_v4_16):
    job = ("slice=v4-16", f"cluster={two_v4_16}", "train.sharding=fsdp", "pipeline.stages=[train,register]")
    job = (*job, "workload._target_=exporting.Exporting", "register.name=diverging", "workload.learning_rate=100")
    job = (*job, "train.steps=40", "checkpoint.every=1")
    first = user.small_job(*job).finish(1)
    found, (bad_step, bad_loss) = first.summary["diagnosis"], first.losses[-1]
    assert not math.isfinite(float(bad_loss))
    assert all(isinstance(loss, float) for _, loss in first.losses[:-1])
    assert (found["cause"], first.summary["status"], first.summary["restarts"]) == ("diverged", "failed", 0)
    assert f"at step {bad_step}" in found["summary"]
    assert first.saved_steps == [bad_step - 3, bad_step - 2, bad_step - 1]
    assert not (first.folder / "model").exists()
    assert not user.mlflow().search_model_versions("name = 'diverging'")

    overrides = shlex.split(found["fix"].rpartition("add: ")[2])
    assert found["fix"] in first.stderr
    assert "'resume_allow=[workload.learning_rate]'" in user.small_job(*job, *overrides[:-1]).finish(2).stderr
    second = user.small_job(*job, *overrides).finish()
    # The last state is finite, but its loss is not, whatever the rate.
    assert [event["step"] for event in second.events("restored")] == [bad_step - 1, bad_step - 2]
    assert second.summary["settings_changed"] == {"workload.learning_rate": {"was": 100, "now": 10}}
    assert second.summary["model_uri"] == "models:/diverging/1"
    assert second.summary["mlflow_run_id"] == first.summary["mlflow_run_id"]
    history = user.mlflow().get_metric_history(second.summary["mlflow_run_id"], "train/loss")
    latest = {point.step: point.value for point in sorted(history, key=lambda point: point.timestamp)}
    assert latest == dict(first.losses + second.losses)
    assert all(map(math.isfinite, latest.values()))
