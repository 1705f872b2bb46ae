"""Writes to one MLflow run, each point once. Only the uploader imports this."""

from collections.abc import Callable, Sequence
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, Run, RunTag
from mlflow.exceptions import MlflowException

from tpu_ray.tracking.mlflow.batch import Batch, StepSet
from tpu_ray.tracking.mlflow.store import fetch_run

NEWEST_LAUNCH_TAG = "tpu_ray.newest_launch_ms"
CHANGED_PARAM_PREFIX = "changed."


class RunGoneError(Exception):
    """The run was deleted, or the server came back with another store."""


class RunWriter:
    """One MLflow run, open for writing."""

    def __init__(self, client: MlflowClient, run: Run, note: Callable[[str], None], progress: Callable[[], None]):
        self.client = client
        self.run_id: str = run.info.run_id
        self._note, self._progress = note, progress
        self._params: dict[str, str] = dict(run.data.params)
        self._histories_to_read = set(run.data.metrics)
        self._steps: dict[str, StepSet] = {}
        self._refused: set[tuple[str, str]] = set()
        self._superseded = 0, 0

    def fetch(self) -> Run:
        run = fetch_run(self.client, self.run_id)
        if run is None:
            raise RunGoneError(f"The store no longer has run {self.run_id}; a new run takes its place.")
        return run

    def claim(self, started_ms: int) -> bool:
        """Whether the launch that started then is the run's newest. Only that one may set its status."""
        newest = int(self.fetch().data.tags.get(NEWEST_LAUNCH_TAG, 0))
        if newest < started_ms:
            self.client.set_tag(self.run_id, NEWEST_LAUNCH_TAG, str(started_ms), synchronous=True)
        return newest <= started_ms

    def supersede(self, step: int, time_ms: int) -> None:
        """Points after this step and before this time no longer stand in for new ones. MLflow can't delete them."""
        if self._superseded != (step, time_ms):
            self._superseded = step, time_ms
            self._histories_to_read.update(self._steps)
            self._steps.clear()

    def write(self, batch: Batch, *, replace_tags: bool) -> None:
        """Safe to repeat after a failure: MLflow stores a point with the same time and value once."""
        changed = {key: value for key, value in batch.params.items() if self._params.get(key, value) != value}
        new = {key: value for key, value in batch.params.items() if key not in self._params}
        self._send("params", [Param(key, value) for key, value in new.items()])
        self._params.update(new)

        tags = {CHANGED_PARAM_PREFIX + key: value for key, value in changed.items()} | batch.tags
        kept = self.fetch().data.tags if tags and not replace_tags else {}
        self._send("tags", [RunTag(key, value) for key, value in tags.items() if key not in kept])

        points = [point for point in batch.points.values() if point.step not in self._steps_of(point.key)]
        self._send("metrics", [Metric(*point) for point in points])
        for point in points:
            self._steps[point.key].add(point.step)
        for name in batch.unusable:
            self._note(f"Left out values of the metric {name!r}: the value or its step is not a number.")

    def _steps_of(self, key: str) -> StepSet:
        if key not in self._steps:
            steps = StepSet()
            if key in self._histories_to_read:
                step, time_ms = self._superseded
                for metric in self.client.get_metric_history(self.run_id, key):
                    if metric.step <= step or metric.timestamp >= time_ms:
                        steps.add(metric.step)
                self._progress()
            self._steps[key] = steps
        return self._steps[key]

    def _send(self, kind: str, items: Sequence[Any]) -> None:
        """Halves a refused batch until the item at fault stands alone."""
        items = [item for item in items if (kind, item.key) not in self._refused]
        if not items:
            return
        try:
            entities: dict[str, Any] = {kind: items}
            self.client.log_batch(self.run_id, **entities, synchronous=True)
        except MlflowException as error:
            if error.error_code not in ("INVALID_PARAMETER_VALUE", "RESOURCE_DOES_NOT_EXIST"):
                raise
            self.fetch()  # a deleted run refuses everything, with the same code
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                raise
            if len(items) == 1:
                self._refused.add((kind, items[0].key))
                self._note(f"Left {items[0].key!r} out of the run's {kind}: {error.message}")
                self._progress()
            else:
                self._send(kind, items[: len(items) // 2])
                self._send(kind, items[len(items) // 2 :])
