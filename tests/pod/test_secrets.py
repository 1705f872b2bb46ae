"""Secrets that the user's code prints, or raises."""

from contextlib import suppress

from tpu_ray.cluster.local import registry

SCRIPT = """
import os, sys, tpu_ray
tpu_ray.report(1, loss=1.0)
print("inherited", os.environ["WANDB_API_KEY"], "given", *sys.argv[1:], "and a token", flush=True)
raise ValueError(os.environ["WANDB_API_KEY"] + " " + sys.argv[2])
"""


def read_actor_logs(address):
    """Ray moves an ended worker's log to `old` at any moment. In this order, one that moves meanwhile is still read."""
    content = b""
    for folder in ("logs", "logs/old"):
        for path in registry.pods()[address].rglob(f"{folder}/worker-*.out"):
            with suppress(FileNotFoundError):
                content += path.read_bytes()
    return content


def test_what_hosts_inherit_and_what_a_script_is_given_reach_no_log(user, two_v4_16):
    (user.folder / "leaky.py").write_text(SCRIPT)
    run = user.exec("v4-16", two_v4_16, "leaky.py", "--hf-token", "hushed", "--split", "validation").finish(1)
    actor_logs = read_actor_logs(two_v4_16)
    assert "inherited *** given --hf-token *** --split validation and a token" in run.stdout
    assert b"inherited ***" in actor_logs
    stored = user.mlflow().get_run(run.summary["mlflow_run_id"])
    user.mlflow().download_artifacts(stored.info.run_id, "run.log", str(user.folder))
    files = [user.folder / "run.log", *(path for path in run.folder.rglob("*") if path.is_file())]
    for content in (run.output.encode(), actor_logs, str(stored).encode(), *(path.read_bytes() for path in files)):
        assert b"hush" not in content
