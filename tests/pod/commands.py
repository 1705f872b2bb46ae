"""Runs the pipeline and tpu-ray as a user would, and reads what they leave."""

import json
import os
import subprocess
import sys
from itertools import count
from pathlib import Path

from tests.records import read_events
from tests.waiting import wait_until

REPOSITORY = Path(__file__).parents[2]
EXAMPLE = REPOSITORY / "docs/examples/jax"
TEST_WORKLOADS = Path(__file__).parent / "workloads"


class Command:
    """Starts at once. `finish` waits for it."""

    def __init__(self, arguments, cwd, folder, env, stdin=subprocess.DEVNULL):
        self.folder = Path(folder)
        self._out, self._err = (self.folder.with_name(f"{self.folder.name}.{name}") for name in ("out", "err"))
        with self._out.open("w") as out, self._err.open("w") as err:
            command = [sys.executable, *map(str, arguments)]
            self.process = subprocess.Popen(command, cwd=cwd, env=env, stdin=stdin, stdout=out, stderr=err)

    @property
    def stdout(self):
        return self._out.read_text()

    @property
    def stderr(self):
        return self._err.read_text()

    @property
    def output(self):
        return self.stdout + self.stderr

    @property
    def json(self):
        return json.loads(self.stdout)

    @property
    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())

    def events(self, name):
        return [event for event in read_events(self.folder / "events.jsonl") if event["event"] == name]

    @property
    def losses(self):
        """Of each time that a step ran, repeats included."""
        return [(event["step"], event["metrics"]["train/loss"]) for event in self.events("step")]

    @property
    def saved_steps(self):
        return sorted(int(path.parent.name[5:]) for path in self.folder.glob("checkpoints/step-*/commit.json"))

    def finish(self, expected=0, timeout_s=400):
        assert self.process.wait(timeout_s) == expected, self.output[-6000:]
        return self

    def wait_for(self, condition, timeout_s=200):
        def met():
            ended = self.process.poll() is not None
            value = condition()
            assert value or not ended, self.output[-6000:]
            return value

        return wait_until(met, timeout_s)

    def wait_for_step(self, step):
        self.wait_for(lambda: any(event["step"] >= step for event in self.events("step")))

    def runtime_pid(self, rank):
        return [event["pid"] for event in self.events("runtime_started") if event["rank"] == rank][-1]


class User:
    """Someone in a folder of their own."""

    def __init__(self, folder, tracking_uri, cache):
        self.folder, self.tracking_uri = Path(folder), tracking_uri
        self.env = {"XDG_CACHE_HOME": str(cache), "MLFLOW_TRACKING_URI": tracking_uri}
        self._numbers = count(1)
        self._started = []

    def python(self, *arguments, run_dir=None, cwd=None, env=None, **options):
        # Not what a test's own connection to a pod has set: a command must find its way by itself.
        own = {name: value for name, value in os.environ.items() if not name.startswith(("RAY_ADDRESS", "RAY_AUTH"))}
        variables = own | self.env | (env or {})
        self._started.append(Command(arguments, cwd or self.folder, run_dir or self._run_dir(), variables, **options))
        return self._started[-1]

    def pipeline(self, *overrides, run_dir=None, **options):
        run_dir = run_dir or self._run_dir()
        return self.python("-m", "pipelines.run", *overrides, f"hydra.run.dir={run_dir}", run_dir=run_dir, **options)

    def small_job(self, *overrides, workload="quirky", **options):
        """The pipeline with a model that compiles in a moment."""
        return self.pipeline("--config-dir", TEST_WORKLOADS, f"workload={workload}", *overrides, **options)

    def tpu_ray(self, *arguments, **options):
        return self.python("-m", "tpu_ray.cli", *arguments, **options)

    def exec(self, slice_name, cluster, *arguments, **options):
        run_dir = self._run_dir()
        where = ("--slice", slice_name, "--cluster", cluster, "--run-dir", run_dir)
        return self.tpu_ray("exec", *where, *arguments, run_dir=run_dir, **options)

    def mlflow(self, tracking_uri=None):
        from mlflow import MlflowClient

        return MlflowClient(tracking_uri or self.tracking_uri)

    def end_commands(self):
        for command in self._started:
            command.process.kill()
            command.process.wait()

    def _run_dir(self):
        return self.folder / f".run{next(self._numbers)}"
