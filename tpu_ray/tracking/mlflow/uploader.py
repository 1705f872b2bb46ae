"""The child process that talks to MLflow. It exits with 0 once everything has arrived, and with 1 if it gives up."""

import gc
import hashlib
import io
import json
import os
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from tpu_ray.core.redaction import redact
from tpu_ray.core.text import plain
from tpu_ray.tracking.launch import LOG, Launch
from tpu_ray.tracking.mlflow.cursor import cursor_file, lineage
from tpu_ray.tracking.mlflow.parent_watchdog import ParentWatchdog
from tpu_ray.tracking.mlflow.uri import remember_credentials

START_TIMEOUT_S = 180  # for importing MLflow and creating a SQLite store, on a machine that is busy compiling
BATCH_INTERVAL_S = 1.0
MAX_RETRY_PAUSE_S = 5.0
_MAX_PROBLEM = 500


def main() -> None:
    arguments = json.loads(os.environ.pop("TPU_RAY_UPLOADER_ARGUMENTS"))
    launch = Launch(Path(arguments["folder"]), arguments["launch"])
    remember_credentials(arguments["uri"])
    # A preempted VM signals every process, and this one has the driver's last events to deliver.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.nice(5)
    # At the usual rate, collecting garbage slows MLflow's imports down.
    gc.set_threshold(20_000)
    log = _Log(launch.folder / LOG)
    sys.stdout = sys.stderr = log
    watchdog = ParentWatchdog(arguments["driver_pid"], arguments["timeout_s"], cursor_file(launch))
    with ExitStack() as locks:
        try:
            for path in _lock_files(launch, live=arguments["live"]):
                _lock(locks, path, log.note)
            _deliver(arguments["uri"], launch, watchdog, log.note)
        except Exception:
            log.note(traceback.format_exc())
            os._exit(2)
    os._exit(0)  # MLflow's exit handlers have nothing of ours to do, and the driver is waiting


def _lock_files(launch: Launch, *, live: bool) -> list[Path]:
    """Newest launch first and the run last: every uploader takes them in this order."""
    launches = lineage(launch)
    paths = [each.path / "mlflow.lock" for each, _ in launches]
    if live:  # a resume by key doesn't know the folder whose uploader may still be finishing
        digest = hashlib.sha256(f"{launches[0][1].store} {launches[0][1].run_key}".encode()).hexdigest()[:24]
        paths.append(Path(tempfile.gettempdir(), f"tpu-ray-{os.getuid()}-mlflow", f"{digest}.lock"))
    return paths


def _lock(locks: ExitStack, path: Path, note: Callable[[str], None]) -> None:
    lock = FileLock(path)
    try:
        locks.enter_context(lock.acquire(blocking=False))
    except Timeout:
        note("Waiting for another process that is delivering this run.")
        locks.enter_context(lock.acquire())  # the watch holds the deadline
    except (OSError, NotImplementedError) as error:
        note(f"Going on without the lock {path}: {error}")


def _deliver(uri: str, launch: Launch, watchdog: ParentWatchdog, note: Callable[[str], None]) -> None:
    launches = lineage(launch)  # read under the locks: another uploader may have moved the cursors
    cursor = launches[0][1]
    with watchdog.allowance() as allow:
        allow(START_TIMEOUT_S)
        from tpu_ray.tracking.mlflow import store
        from tpu_ray.tracking.mlflow.run_uploader import RunUploader

    uploader = RunUploader(uri, launches, watchdog, note)
    prepared, failures = False, 0
    while True:
        ended = watchdog.driver_gone.is_set()
        try:
            if not prepared:
                with watchdog.allowance() as allow:
                    allow(START_TIMEOUT_S)
                    store.prepare(uri)
                prepared = True
            uploader.catch_up(ended=ended)
        except Exception as error:  # whatever a store or its driver raises, the answer is to try again
            cursor.problem = redact(plain(" ".join(f"{type(error).__name__}: {error}".split())))[:_MAX_PROBLEM]
            cursor.try_save(launch)
            if not failures:
                note(f"Can't deliver yet; the record is on disk and will be sent again. {cursor.problem}")
            failures += 1
        else:
            if ended:
                return
            if failures:
                cursor.problem, failures = None, 0
                cursor.try_save(launch)
                note("Delivering again.")
        if ended:
            time.sleep(BATCH_INTERVAL_S / 2)
        else:
            watchdog.driver_gone.wait(min(BATCH_INTERVAL_S * max(failures, 1), MAX_RETRY_PAUSE_S))


class _Log(io.TextIOBase):
    """Stands in for stdout and stderr. Whole lines are redacted, since a secret may span two writes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._partial = self._last = ""

    def write(self, text: str) -> int:
        lines, _, self._partial = (self._partial + text).rpartition("\n")
        if lines.strip():
            self.note(lines)
        return len(text)

    def note(self, text: str) -> None:
        if text != self._last:
            self._last = text
            with suppress(OSError), self._path.open("a", encoding="utf-8", errors="replace") as file:
                file.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')} mlflow: {redact(plain(text))}\n")
