"""The job runs from a wheel, outside the checkout."""

import subprocess
import sys
import sysconfig
import zipfile

from tests.pod.commands import REPOSITORY


def test_the_wheel_holds_all_that_the_job_needs(user, v4_8, tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=REPOSITORY, check=True
    )
    [wheel] = tmp_path.glob("*.whl")
    installed = tmp_path / "site-packages"
    zipfile.ZipFile(wheel).extractall(installed)
    assert {path.name.partition("-")[0] for path in installed.iterdir()} == {"tpu_ray", "pipelines"}

    # -S leaves out the editable install, which would lead back to the checkout.
    search_path = {"PYTHONPATH": f"{installed}:{sysconfig.get_path('purelib')}"}
    job = (
        "+slice=v4-8",
        f"cluster={v4_8}",
        "train.steps=2",
        "train.eval_batches=0",
        "model.num_layers=1",
        "hydra.run.dir=run",
    )
    run = user.python("-S", "-m", "pipelines.run", *job, env=search_path, run_dir=user.folder / "run").finish()
    assert run.summary["steps"] == 2
