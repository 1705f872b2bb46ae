"""The driver's side of MLflow. It never imports MLflow, and waits for the store only when asked to."""

import logging
import re
import shlex
import shutil
import time
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from tpu_ray.core.errors import InputError
from tpu_ray.core.files import link_or_copy
from tpu_ray.core.redaction import redact
from tpu_ray.tracking.files import SLOWEST_UPLOAD_BYTES_PER_S
from tpu_ray.tracking.launch import MODEL, Launch
from tpu_ray.tracking.mlflow.cursor import Cursor, load_cursor, tracked_launches
from tpu_ray.tracking.mlflow.uploader_process import POLL_S, UploaderProcess, warn_undelivered
from tpu_ray.tracking.mlflow.uri import hide_password, is_http, resolve_tracking_uri, without_login
from tpu_ray.tracking.run_folder import MLFLOW_STATUS, RunFolder

REGISTRATION_TIMEOUT_S = 120  # on top of the upload's own time
_OUTAGE_S = 7  # of failed attempts; longer than the uploader's pause between two
_MAX_NAME = 500  # MLflow's limit for an experiment

logger = logging.getLogger(__name__)


class Tracker:
    """Mirrors a run folder's events into one MLflow run.

    To continue a run, give its `run_key`, the `earlier` folder or both.
    """

    def __init__(
        self,
        folder: RunFolder,
        *,
        tracking_uri: str | None,
        experiment: str,
        run_name: str,
        run_key: str | None = None,
        earlier: Path | None = None,
        flush_timeout_s: float = 30,
    ) -> None:
        if not experiment.strip() or len(experiment) > _MAX_NAME:
            raise InputError(f"An MLflow experiment's name takes 1 to {_MAX_NAME} characters.")
        if run_key and not re.fullmatch(r"[A-Za-z0-9][\w-]{0,127}", run_key):
            raise InputError(f"{run_key!r} can't identify an MLflow run: use letters, digits, '-' and '_'.")
        self._folder, self._flush_timeout_s = folder, flush_timeout_s
        self._uri = resolve_tracking_uri(tracking_uri)
        self._uploader: UploaderProcess | None = None
        self._started = False
        self._outcome: bool | None = None

        resumed = _resumed_launch(folder, earlier, run_key)
        key = run_key or (resumed[1].run_key if resumed else uuid4().hex)
        started_ms = max(int(time.time() * 1000), resumed[1].started_ms + 1 if resumed else 0)
        # MLflow's column for a run's name holds 250 characters.
        self._cursor = Cursor(hide_password(self._uri), experiment, redact(run_name)[:250], key, started_ms)
        if resumed:
            self._cursor.follow(folder.launch, *resumed)
            self._cursor.continues = resumed[1].run_id or resumed[1].continues

    def start(self) -> None:
        if self._started:
            return
        self._started = True
        try:
            self._cursor.save(self._folder.launch)
            self._uploader = UploaderProcess(self._folder.launch, self._uri, self._flush_timeout_s, live=True)
            self._uploader.set_priority(awaited=False)
        except OSError as error:
            logger.warning("Can't start sending to MLflow (%s). The run goes on.", error.strerror)

    @property
    def run_key(self) -> str:
        """Finds this run again even if its id was never learnt."""
        return self._cursor.run_key

    @property
    def run_id(self) -> str | None:
        """None until the store has confirmed the run."""
        return self._latest().run_id

    def wait_for_run_id(self, timeout_s: float) -> str | None:
        self._hurry()
        deadline = time.monotonic() + timeout_s
        while not self.run_id and time.monotonic() < deadline and self._uploader and self._uploader.is_running():
            time.sleep(POLL_S)
        return self.run_id

    @property
    def store(self) -> str:
        """The tracking URI, its password hidden."""
        return self._cursor.store

    def register(self, model: Path | str, name: str, step: int, digest: str, *, by_location: bool = False) -> None:
        """Has the run folder's model logged and registered. `digest` tells the run's models apart.

        With `by_location` nothing is uploaded, and `model` may also be a string: a location in shared storage.
        """
        if isinstance(model, Path):
            # A later launch may replace the folder before MLflow has it.
            kept = self._folder.launch.kept_copy(MODEL)
            shutil.rmtree(kept, ignore_errors=True)
            model = shutil.copytree(model, kept, copy_function=link_or_copy).absolute()
        where = {"location": str(model)} if by_location else {}
        self._folder.emit("model_stored", name=name, step=step, digest=digest, **where)

    @property
    def model_uri(self) -> str | None:
        """None until the registry has confirmed the version."""
        return self._latest().model_uri

    def wait_for_registration(self, num_bytes: int) -> None:
        """Gives up early on a store that is failing. The uploader goes on trying."""
        self._hurry()
        sound_at = time.monotonic()
        deadline = sound_at + REGISTRATION_TIMEOUT_S + num_bytes / SLOWEST_UPLOAD_BYTES_PER_S
        while not self.model_uri and self._uploader and self._uploader.is_running():
            if not self._cursor.problem:
                sound_at = time.monotonic()
            if time.monotonic() > min(deadline, sound_at + _OUTAGE_S):
                return
            time.sleep(POLL_S)

    def where(self) -> str:
        """How to open the run."""
        cursor = self._latest()
        view = "?workflowType=machine_learning"  # Otherwise the UI files the run under GenAI's evaluations.
        page = f"/#/experiments/{cursor.experiment_id}/runs/{cursor.run_id}{view}" if cursor.run_id else ""
        if is_http(self._uri):
            return without_login(self._uri) + page
        if not self._uri.startswith(("sqlite", "file", "postgresql", "mysql", "mssql")):
            return f"run {cursor.run_id or cursor.run_name} of {cursor.experiment} in {cursor.store}"
        command = shlex.join(["mlflow", "ui", "--backend-store-uri", cursor.store])
        if self._uri.startswith("file"):
            command = f"MLFLOW_ALLOW_FILE_STORE=true {command}"
        return f"{command}\nthen open http://127.0.0.1:5000{page}"

    def close(self) -> bool:
        """Waits for the rest to arrive, for as long as there is progress. False, with a warning, if some has not."""
        if self._outcome is None:
            self._outcome = not self._started or self._finish()
        return self._outcome

    def _hurry(self) -> None:
        if self._uploader:
            self._uploader.set_priority(awaited=True)

    def _finish(self) -> bool:
        self._hurry()
        launch, all_on_disk = self._folder.launch, self._folder.flush()
        status = MLFLOW_STATUS.get(self._folder.status or "", "")
        delivered = self._uploader is not None and self._uploader.finish(status)
        if self._uploader is None or self._uploader.was_killed:  # perhaps for memory
            with suppress(OSError):
                self._latest().save(launch)
                self._uploader = UploaderProcess(launch, self._uri, self._flush_timeout_s, live=True)
                delivered = self._uploader.finish(status)
        if not delivered:
            warn_undelivered(launch, self._uri)
        elif not all_on_disk:
            logger.warning("MLflow lacks the last events of this run: they could not be written to %s.", launch.folder)
        return delivered and all_on_disk

    def _latest(self) -> Cursor:
        self._cursor = load_cursor(self._folder.launch) or self._cursor
        return self._cursor


def _resumed_launch(folder: RunFolder, earlier: Path | None, run_key: str | None) -> tuple[Launch, Cursor] | None:
    """The last launch of the same run in `earlier` or in this folder, or failing that, the last in `earlier`."""
    named = tracked_launches(Path(earlier)) if earlier else []
    same_run = [
        (launch, cursor) for launch, cursor in (*named, *tracked_launches(folder.path)) if cursor.run_key == run_key
    ]
    return next((found for found in (*same_run, *named) if found[0] != folder.launch), None)
