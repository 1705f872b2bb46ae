"""The driver's hold on the process that `uploader.py` runs in."""

import json
import logging
import os
import shlex
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from tpu_ray.core.redaction import MASK
from tpu_ray.tracking.launch import LOG, Launch
from tpu_ray.tracking.mlflow.cursor import cursor_file, load_cursor
from tpu_ray.tracking.mlflow.uri import hide_password

SILENT_UPLOADER_TIMEOUT_S = 60  # an uploader keeps its own deadline; this one is for an uploader that is frozen
POLL_S = 0.05

_START_UPLOADER = "import sys; sys.path.append(sys.argv[1]); from tpu_ray.tracking.mlflow.uploader import main; main()"
_FORCED_ENV = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # the uploader retries, without MLflow's minutes of back-off
    "JAX_PLATFORMS": "cpu",
}

logger = logging.getLogger(__name__)


def mlflow_environment(request_timeout_s: int = 60) -> dict[str, str]:
    """For a child process that uses MLflow."""
    defaults = {"MLFLOW_HTTP_REQUEST_TIMEOUT": str(request_timeout_s), "MLFLOW_ALLOW_FILE_STORE": "true"}
    return {**defaults, **os.environ, **_FORCED_ENV}


class UploaderProcess:
    """Starts an uploader for the launch. `live` is for the launch's own driver, and not for a later `sync`."""

    def __init__(self, launch: Launch, uri: str, timeout_s: float, *, live: bool) -> None:
        arguments = {
            "folder": str(launch.folder),
            "launch": launch.number,
            "uri": uri,
            "timeout_s": timeout_s,
            "driver_pid": os.getpid(),
            "live": live,
        }
        self._launch = launch
        self._process = subprocess.Popen(
            # -P: a user's own mlflow.py or random.py in the current directory must not be imported.
            [sys.executable, "-P", "-c", _START_UPLOADER, str(Path(__file__).parents[3])],
            env={**mlflow_environment(), "TPU_RAY_UPLOADER_ARGUMENTS": json.dumps(arguments)},
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            bufsize=0,
            start_new_session=True,  # Ctrl-C is for the driver
        )

    def is_running(self) -> bool:
        return self._process.poll() is None

    @property
    def was_killed(self) -> bool:
        """Whether `finish` found it ended by a signal."""
        return (self._process.returncode or 0) < 0

    def set_priority(self, *, awaited: bool) -> None:
        """Until it is waited for, the uploader leaves the CPU to the runtime that often shares the driver's host.

        Where Linux shares the CPU out by session, a process's own niceness counts only within its session.
        """
        if self.is_running():
            with suppress(OSError):
                Path(f"/proc/{self._process.pid}/autogroup").write_text("0" if awaited else "10")

    def finish(self, status: str = "") -> bool:
        """Tells the uploader that no more events will come, and waits while its heart beats. True if all arrived."""
        stdin = self._process.stdin
        assert stdin
        if not stdin.closed:  # closed already if Ctrl-C cut an earlier wait short
            with suppress(BrokenPipeError), stdin:
                stdin.write(f"{status}\n".encode())
        last_beat, heard_at = 0, time.monotonic()
        while self.is_running():
            with suppress(OSError):
                if (beat := cursor_file(self._launch).stat().st_mtime_ns) != last_beat:
                    last_beat, heard_at = beat, time.monotonic()
            if time.monotonic() - heard_at > SILENT_UPLOADER_TIMEOUT_S:
                self._process.kill()
                return False
            time.sleep(POLL_S)
        return self._process.returncode == 0


def warn_undelivered(launch: Launch, uri: str) -> None:
    cursor, shown = load_cursor(launch), hide_password(uri)
    logger.warning(
        "MLflow does not have all of this run yet (%s). Nothing is lost. To deliver the rest%s:\n  %s",
        cursor.problem if cursor and cursor.problem else f"no progress in time; see {launch.folder / LOG}",
        f", with the password in place of {MASK}" if shown != uri else "",
        shlex.join(["tpu-ray", "sync", str(launch.folder), "--tracking-uri", shown]),
    )
