"""The driver's side of MLflow. It never imports MLflow, and waits for the store only when asked to."""

import json
import logging
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

from tpu_ray.errors import InputError
from tpu_ray.redaction import MASK, redact
from tpu_ray.tracking.cursor import Cursor, cursor_file, load_cursor, tracked_launches
from tpu_ray.tracking.files import SLOWEST_UPLOAD_BYTES_PER_S, link_or_copy
from tpu_ray.tracking.launch import LOG, MODEL, Launch
from tpu_ray.tracking.run_folder import MLFLOW_STATUS, RunFolder
from tpu_ray.tracking.uri import check_tracking_uri, hide_password, is_http, resolve_tracking_uri, without_login

__all__ = [
    "Tracker",
    "check_tracking_uri",
    "deliver",
    "mlflow_environment",
    "recorded_run_id",
    "registered_models",
    "with_password",
]

SILENT_COURIER_TIMEOUT_S = 60  # a courier keeps its own deadline; this one is for a courier that is frozen
REGISTRATION_TIMEOUT_S = 120  # on top of the upload's own time
_OUTAGE_S = 7  # of failed attempts; longer than the courier's pause between two
_POLL_S = 0.05
_LONGEST_NAME = 500  # MLflow's limit for an experiment

_START_COURIER = "import sys; sys.path.append(sys.argv[1]); from tpu_ray.tracking.courier import main; main()"
_FORCED_ENV = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # the courier retries, without MLflow's minutes of back-off
    "JAX_PLATFORMS": "cpu",
}

logger = logging.getLogger(__name__)


class Tracker:
    """Mirrors a run folder's events into one MLflow run.

    To continue a run, give any of its `run_id`, its `run_key` and the `earlier` folder.
    """

    def __init__(
        self,
        folder: RunFolder,
        *,
        tracking_uri: str | None,
        experiment: str,
        run_name: str,
        run_id: str | None = None,
        run_key: str | None = None,
        earlier: Path | None = None,
        flush_timeout_s: float = 30,
    ) -> None:
        if not experiment.strip() or len(experiment) > _LONGEST_NAME:
            raise InputError(f"An MLflow experiment's name takes 1 to {_LONGEST_NAME} characters.")
        for name in (run_id, run_key):
            if name and not re.fullmatch(r"[A-Za-z0-9][\w-]{0,127}", name):
                raise InputError(f"{name!r} can't identify an MLflow run: use letters, digits, '-' and '_'.")
        self._folder, self._flush_timeout_s = folder, flush_timeout_s
        self._uri = resolve_tracking_uri(tracking_uri)
        self._courier: subprocess.Popen[bytes] | None = None
        self._started = False
        self._outcome: bool | None = None

        resumed = _resumed_launch(folder, earlier, run_id, run_key)
        key = run_key or (resumed[1].run_key if resumed else run_id or uuid4().hex)
        started_ms = max(int(time.time() * 1000), resumed[1].started_ms + 1 if resumed else 0)
        # MLflow's column for a run's name holds 250 characters.
        self._cursor = Cursor(hide_password(self._uri), experiment, redact(run_name)[:250], key, started_ms, run_id)
        if resumed:
            self._cursor.follow(folder.launch, *resumed)
            self._cursor.continues = run_id or resumed[1].run_id or resumed[1].continues

    def start(self) -> None:
        if self._started:
            return
        self._started = True
        try:
            self._cursor.save(self._folder.launch)
            self._courier = _start_courier(self._folder.launch, self._uri, self._flush_timeout_s, live=True)
            self._hurry(False)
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
        self._hurry(True)
        deadline = time.monotonic() + timeout_s
        while not self.run_id and time.monotonic() < deadline and self._courier and self._courier.poll() is None:
            time.sleep(_POLL_S)
        return self.run_id

    @property
    def store(self) -> str:
        """The tracking URI, its password hidden."""
        return self._cursor.store

    def register(self, model: Path, name: str, step: int, digest: str) -> None:
        """Has the folder logged as a model of this run, and registered. `digest` tells the run's models apart."""
        # A later launch may replace the folder before MLflow has it.
        kept = self._folder.launch.kept_copy(MODEL)
        shutil.rmtree(kept, ignore_errors=True)
        shutil.copytree(model, kept, copy_function=link_or_copy)
        self._folder.emit("model_stored", name=name, step=step, digest=digest)

    @property
    def model_uri(self) -> str | None:
        """None until the registry has confirmed the version."""
        return self._latest().model_uri

    def wait_for_registration(self, num_bytes: int) -> None:
        """Gives up early on a store that is failing. The courier goes on trying."""
        self._hurry(True)
        sound_at = time.monotonic()
        deadline = sound_at + REGISTRATION_TIMEOUT_S + num_bytes / SLOWEST_UPLOAD_BYTES_PER_S
        while not self.model_uri and self._courier and self._courier.poll() is None:
            if not self._cursor.problem:
                sound_at = time.monotonic()
            if time.monotonic() > min(deadline, sound_at + _OUTAGE_S):
                return
            time.sleep(_POLL_S)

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

    def _hurry(self, awaited: bool) -> None:
        """Until it is waited for, the courier leaves the CPU to the runtime that often shares the driver's host.

        Where Linux shares the CPU out by session, a process's own niceness counts only within its session.
        """
        if self._courier and self._courier.poll() is None:
            with suppress(OSError):
                Path(f"/proc/{self._courier.pid}/autogroup").write_text("0" if awaited else "10")

    def _finish(self) -> bool:
        self._hurry(True)
        launch, all_on_disk = self._folder.launch, self._folder.flush()
        status = MLFLOW_STATUS.get(self._folder.status or "", "")
        delivered = self._courier is not None and _wait_for(self._courier, launch, status)
        if self._courier is None or (self._courier.returncode or 0) < 0:  # killed, perhaps for memory
            with suppress(OSError):
                self._latest().save(launch)
                self._courier = _start_courier(launch, self._uri, self._flush_timeout_s, live=True)
                delivered = _wait_for(self._courier, launch, status)
        if not delivered:
            _warn_undelivered(launch, self._uri)
        elif not all_on_disk:
            logger.warning("MLflow lacks the last events of this run: they could not be written to %s.", launch.folder)
        return delivered and all_on_disk

    def _latest(self) -> Cursor:
        self._cursor = load_cursor(self._folder.launch) or self._cursor
        return self._cursor


def deliver(path: Path, tracking_uri: str | None = None, *, flush_timeout_s: float = 30) -> bool:
    """Sends what an ended run's folder still owes, by default to the store that the run used."""
    tracked = tracked_launches(Path(path))
    if not tracked:
        raise InputError(f"{path} is not the folder of a tracked run: it has no launches/*/mlflow.json.")
    given = resolve_tracking_uri(tracking_uri) if tracking_uri else None
    complete = True
    for launch, stale in tracked:
        cursor = load_cursor(launch) or stale  # a later launch takes along those that it resumed
        if cursor.delivered and (given is None or hide_password(given) == cursor.store):
            continue
        uri = given or with_password(cursor.store)
        if not _wait_for(_start_courier(launch, uri, flush_timeout_s, live=False), launch):
            _warn_undelivered(launch, uri)
            complete = False
    return complete


def recorded_run_id(path: Path) -> str | None:
    """The MLflow run of the folder's last launch, if it is known."""
    return next((cursor.run_id or cursor.continues for _, cursor in tracked_launches(Path(path))), None)


def registered_models(path: Path) -> list[str]:
    """The URIs of what the folder's launches have registered, oldest first."""
    return list(dict.fromkeys(cursor.model_uri for _, cursor in tracked_launches(Path(path))[::-1] if cursor.model_uri))


def _resumed_launch(
    folder: RunFolder, earlier: Path | None, run_id: str | None, run_key: str | None
) -> tuple[Launch, Cursor] | None:
    """The last launch of the same run in `earlier` or in this folder, or failing that, the last in `earlier`."""
    named = tracked_launches(Path(earlier)) if earlier else []
    same_run = [
        (launch, cursor)
        for launch, cursor in (*named, *tracked_launches(folder.path))
        if cursor.run_key == run_key or (run_id and cursor.run_id == run_id)
    ]
    return next((found for found in (*same_run, *named) if found[0] != folder.launch), None)


def mlflow_environment(request_timeout_s: int = 60) -> dict[str, str]:
    """For a child process that uses MLflow."""
    defaults = {"MLFLOW_HTTP_REQUEST_TIMEOUT": str(request_timeout_s), "MLFLOW_ALLOW_FILE_STORE": "true"}
    return {**defaults, **os.environ, **_FORCED_ENV}


def with_password(store: str) -> str:
    if MASK not in store:
        return resolve_tracking_uri(store)
    from_environment = os.environ.get("MLFLOW_TRACKING_URI", "").rstrip("/")
    if hide_password(from_environment) == store:
        return resolve_tracking_uri(from_environment)
    raise InputError(f"The password for {store} is not kept on disk. Give the whole URI with --tracking-uri.")


def _start_courier(launch: Launch, uri: str, timeout_s: float, *, live: bool) -> "subprocess.Popen[bytes]":
    orders = {
        "folder": str(launch.folder),
        "launch": launch.number,
        "uri": uri,
        "timeout_s": timeout_s,
        "driver_pid": os.getpid(),
        "live": live,
    }
    return subprocess.Popen(
        # -P: a user's own mlflow.py or random.py in the current directory must not be imported.
        [sys.executable, "-P", "-c", _START_COURIER, str(Path(__file__).parents[2])],
        env={**mlflow_environment(), "TPU_RAY_COURIER_ORDERS": json.dumps(orders)},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,  # Ctrl-C is for the driver
    )


def _wait_for(courier: "subprocess.Popen[bytes]", launch: Launch, status: str = "") -> bool:
    """Tells the courier that no more events will come, and waits while its heart beats."""
    assert courier.stdin
    if not courier.stdin.closed:  # closed already if Ctrl-C cut an earlier wait short
        with suppress(BrokenPipeError), courier.stdin:
            courier.stdin.write(f"{status}\n".encode())
    last_beat, heard_at = 0, time.monotonic()
    while courier.poll() is None:
        with suppress(OSError):
            if (beat := cursor_file(launch).stat().st_mtime_ns) != last_beat:
                last_beat, heard_at = beat, time.monotonic()
        if time.monotonic() - heard_at > SILENT_COURIER_TIMEOUT_S:
            courier.kill()
            return False
        time.sleep(_POLL_S)
    return courier.returncode == 0


def _warn_undelivered(launch: Launch, uri: str) -> None:
    cursor, shown = load_cursor(launch), hide_password(uri)
    logger.warning(
        "MLflow does not have all of this run yet (%s). Nothing is lost. To deliver the rest%s:\n  %s",
        cursor.problem if cursor and cursor.problem else f"no progress in time; see {launch.folder / LOG}",
        f", with the password in place of {MASK}" if shown != uri else "",
        shlex.join(["tpu-ray", "sync", str(launch.folder), "--tracking-uri", shown]),
    )
