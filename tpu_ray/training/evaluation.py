"""Runs the workload's `evaluate` on held-out batches, during training and after it."""

from collections import defaultdict
from statistics import fmean
from typing import Any

from tpu_ray.gang.worker_group import WorkerGroup
from tpu_ray.training.compile import CompiledPrograms
from tpu_ray.training.goodput import Goodput
from tpu_ray.training.worker import TrainWorker

_PREFIX = "eval/"


class Evaluator:
    """Keeps the means at each step. Every evaluation sees the same batches, so they can be compared."""

    def __init__(self, num_batches: int, programs: CompiledPrograms, goodput: Goodput) -> None:
        self.by_step: dict[int, dict[str, float]] = {}
        """Those of the schedule, also from earlier launches."""
        self.step = -1
        """No evaluation is owed for this step, or an earlier one."""
        self._num_batches, self._programs, self._goodput = num_batches, programs, goodput
        self._latest: tuple[int, dict[str, float]] | None = None

    def means(self, workers: WorkerGroup, step: int) -> dict[str, float]:
        if self._latest is None or self._latest[0] != step:
            values = defaultdict[str, list[float]](list)
            for index in range(1, self._num_batches + 1):
                if self._programs.prepare(workers, "evaluate", index):
                    self._goodput.book("compiling")
                for name, value in workers.watched(TrainWorker.evaluate, index).result()[0].items():
                    values[name].append(value)
                self._goodput.book("evaluating")
            self._latest = step, {name: fmean(series) for name, series in values.items()}
        return self._latest[1]

    def run(self, workers: WorkerGroup, step: int) -> dict[str, float]:
        """Gives the metrics under the names that they are logged with."""
        self.by_step[step], self.step = self.means(workers, step), step
        return {_PREFIX + name: value for name, value in self.by_step[step].items()}

    def rewind(self, step: int, history: list[dict[str, Any]]) -> None:
        """`history` has the steps of earlier launches, if they have yet to be taken in."""
        for entry in history:
            own = {name: value for name, value in entry["metrics"].items() if name.startswith(_PREFIX)}
            if own:
                self.by_step[entry["step"]] = {name.removeprefix(_PREFIX): value for name, value in own.items()}
        # The state of step 0 is made anew, and its record has gone with the runtimes.
        self.by_step = {own: means for own, means in self.by_step.items() if own <= step and step}
        self.step, self._latest = step if step in self.by_step else step - 1, None


def describe_evaluation(step: int, metrics: dict[str, float]) -> str:
    return f"Step {step}: held-out " + ", ".join(
        f"{name.removeprefix(_PREFIX)} {own:.4f}" for name, own in metrics.items()
    )
