"""Carries the events of a launch, and of those that it resumed, into one MLflow run."""

import time
from collections.abc import Callable
from itertools import islice
from typing import Any

from mlflow.exceptions import RestException

from tpu_ray.tracking.launch import EVENTS, LOG, MODEL, Launch
from tpu_ray.tracking.mlflow import artifacts, store
from tpu_ray.tracking.mlflow.batch import Batch
from tpu_ray.tracking.mlflow.cursor import Cursor
from tpu_ray.tracking.mlflow.parent_watchdog import ParentWatchdog
from tpu_ray.tracking.mlflow.run_writer import RunGoneError, RunWriter
from tpu_ray.tracking.mlflow.uri import hide_password
from tpu_ray.tracking.run_folder import events_from

EVENTS_PER_BATCH = 200
STATUS_CHECK_INTERVAL_S = 30
# A write costs about the same however few points it has.
STEPS_GATHER_S = 5
_MAY_PASS = ("INTERNAL_ERROR", "TEMPORARILY_UNAVAILABLE", "REQUEST_LIMIT_EXCEEDED", "RESOURCE_EXHAUSTED")


class RunUploader:
    """Sends whatever the run folder has and MLflow lacks."""

    def __init__(
        self, uri: str, lineage: list[tuple[Launch, Cursor]], watchdog: ParentWatchdog, note: Callable[[str], None]
    ):
        self._uri, self._lineage, self._watchdog, self._note = uri, lineage, watchdog, note
        self._launch, self._cursor = lineage[0]
        self._names = {name: stored for _, cursor in lineage for name, stored in cursor.names.items()}
        self._writer: RunWriter | None = None
        self._newest = False
        self._status: str | None = None
        self._status_due = self._steps_due = 0.0

    def catch_up(self, *, ended: bool) -> None:
        """Sends all that is on disk now. `ended` promises that no more will come. After an error, call it again."""
        try:
            writer = self._writer = self._writer or self._attach()
            for launch, cursor in self._lineage[::-1]:
                if cursor is self._cursor or not cursor.delivered:
                    self._send_events(writer, launch, cursor, ended=ended or cursor is not self._cursor)
            try:
                self._send_files(writer)
            finally:  # an artifact store that is out of reach must not leave the status untrue
                self._send_status(writer)
            if ended:
                self._mark_delivered(self._launch, self._cursor)
        except RunGoneError:
            self._writer = None
            raise

    def _attach(self) -> RunWriter:
        client = store.connect(self._uri)
        run = store.find_or_create_run(client, self._uri, [cursor for _, cursor in self._lineage])
        writer = RunWriter(client, run, self._note, self._watchdog.progress)
        self._newest = writer.claim(self._cursor.started_ms)
        if self._newest and run.data.tags.get(store.KEY_TAG) != self._cursor.run_key:
            client.set_tag(writer.run_id, store.KEY_TAG, self._cursor.run_key, synchronous=True)
        if self._newest and run.info.status != "RUNNING" and not self._cursor.status:
            client.update_run(writer.run_id, "RUNNING")
        for launch, cursor in self._lineage:
            if cursor.run_id != writer.run_id:
                cursor.rewind(launch)
            cursor.run_id, cursor.experiment_id = writer.run_id, run.info.experiment_id
            cursor.store, cursor.problem = hide_password(self._uri), None
            cursor.try_save(launch)
        self._status = None
        self._watchdog.progress()
        return writer

    def _send_events(self, writer: RunWriter, launch: Launch, cursor: Cursor, *, ended: bool) -> None:
        while events := list(islice(events_from(launch.folder / EVENTS, cursor.offset), EVENTS_PER_BATCH)):
            only_steps = len(events) < EVENTS_PER_BATCH and all(event["event"] == "step" for event, _ in events)
            if only_steps and not ended and time.monotonic() < self._steps_due:
                return
            batch = Batch(self._names, last_event_ms=cursor.last_event_ms or cursor.started_ms)
            for event, _ in events:
                if event.get("launch") == launch.number:
                    batch.add(event)
            for name in batch.renamed:
                self._note(f"{name!r} is {self._names[name]!r} in MLflow, which can't tell it from another name.")
            cursor.names, cursor.superseded = self._names, batch.superseded or cursor.superseded
            if cursor.superseded:
                writer.supersede(*cursor.superseded)
            writer.write(batch, replace_tags=self._newest)
            self._steps_due = time.monotonic() + STEPS_GATHER_S
            cursor.offset, cursor.last_event_ms = events[-1][1], batch.last_event_ms
            cursor.status = batch.status or cursor.status
            cursor.model = batch.model or cursor.model
            cursor.delivered = False
            cursor.artifacts = list(dict.fromkeys(cursor.artifacts + batch.artifacts))
            cursor.try_save(launch)
            self._watchdog.progress()
            if len(events) < EVENTS_PER_BATCH and not ended:
                return  # or a fast run would be sent an event at a time, and its artifacts never
        if ended and not cursor.status:
            cursor.status = (self._watchdog.final_status if cursor is self._cursor else None) or "KILLED"
            cursor.artifacts = list(dict.fromkeys([*cursor.artifacts, LOG]))
            cursor.try_save(launch)

    def _send_files(self, writer: RunWriter) -> None:
        try:
            for launch, cursor in self._lineage[::-1]:  # so that a later model gets the higher version
                self._send_model(writer, launch, cursor)
        finally:  # a registry that refuses must not hold back the log
            for launch, cursor in self._lineage:
                self._send_artifacts(writer, launch, cursor)
                if cursor is not self._cursor and not cursor.model:
                    self._mark_delivered(launch, cursor)

    def _send_model(self, writer: RunWriter, launch: Launch, cursor: Cursor) -> None:
        if not cursor.model:
            return
        if (folder := launch.kept_copy(MODEL)).is_dir() or cursor.model.get("location"):
            try:
                with self._watchdog.allowance() as allow:
                    cursor.model_uri = artifacts.register(writer, folder, cursor.model, allow)
                self._note(f"Registered {cursor.model_uri}")
            except RestException as error:
                if error.error_code in _MAY_PASS or not self._is_renamed(cursor.model):
                    raise
                self._note(f"Left out {cursor.model['name']}, as a later launch has another name for it: {error}")
        else:
            self._note(f"Left out the model: {folder} is gone.")
        cursor.model = None
        cursor.try_save(launch)

    def _is_renamed(self, model: dict[str, Any]) -> bool:
        """A name that the registry refuses must not hold back the one that corrects it."""
        newest = self._cursor.model
        return bool(newest and newest["name"] != model["name"])

    def _send_artifacts(self, writer: RunWriter, launch: Launch, cursor: Cursor) -> None:
        if not cursor.artifacts:
            return
        newest = cursor is self._cursor and writer.claim(cursor.started_ms)
        failure = None
        for name in list(cursor.artifacts):
            try:
                with self._watchdog.allowance() as allow:
                    found = artifacts.upload(
                        writer, launch, name, started_ms=cursor.started_ms, newest=newest, allow=allow
                    )
            except Exception as error:  # one file that is too large must not hold back the others
                failure = error
                continue
            if not found:
                self._note(f"Left out the artifact {name!r}: the run folder has no such file.")
            cursor.artifacts.remove(name)
            cursor.try_save(launch)
            self._watchdog.progress()
        if failure:
            raise failure

    def _send_status(self, writer: RunWriter) -> None:
        status = self._cursor.status or "RUNNING"
        if status == self._status and time.monotonic() < self._status_due:
            return
        # MLflow has no compare-and-set, so RUNNING is repeated in case an older launch slipped in its KILLED.
        if writer.claim(self._cursor.started_ms):
            if status == "RUNNING":
                writer.client.update_run(writer.run_id, status)
            else:
                writer.client.set_terminated(writer.run_id, status, self._cursor.last_event_ms)
        if status != self._status:
            self._watchdog.progress()
        self._status, self._status_due = status, time.monotonic() + STATUS_CHECK_INTERVAL_S

    def _mark_delivered(self, launch: Launch, cursor: Cursor) -> None:
        if not cursor.delivered:
            cursor.delivered, cursor.problem = True, None
            cursor.try_save(launch)
