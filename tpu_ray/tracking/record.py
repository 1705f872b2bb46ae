"""The beginning and end of a run's record, in its folder and in MLflow."""

import getpass
import os
import platform
import signal
from contextlib import suppress
from importlib import metadata
from typing import Any, NoReturn

from tpu_ray.core.errors import Cause, Diagnosis, findings_json
from tpu_ray.core.settings import setting
from tpu_ray.gang.spec import GangSpec
from tpu_ray.slices.shape import SliceShape
from tpu_ray.tracking.mlflow.tracker import Tracker
from tpu_ray.tracking.observer import TerminalObserver
from tpu_ray.tracking.outcome import INTERRUPTED, Outcome
from tpu_ray.tracking.run_folder import RunFolder

_PACKAGES = ("tpu-ray", "ray", "jax", "jaxlib", "libtpu", "flax", "optax", "torch", "torch_xla", "mlflow")
_RUN_ID_TIMEOUT_S = 30
_LAST_WRITES_S = 0.5


def _version_tags() -> dict[str, str]:
    tags = {"version.python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            tags[f"version.{package}"] = metadata.version(package)
    return tags


def _origin_tags(source: str) -> dict[str, str]:
    """What MLflow's UI shows as "Source" and "Created by"."""
    tags = {"mlflow.source.name": source, "mlflow.source.type": "LOCAL"}
    with suppress(KeyError, OSError):  # Containers often run as a user without a name.
        tags["mlflow.user"] = getpass.getuser()
    return tags


class RunRecord:
    """Keeps a run's summary, and writes its first and last events."""

    def __init__(
        self, folder: RunFolder, observer: TerminalObserver, spec: GangSpec, params: dict[str, Any], source: str
    ) -> None:
        self.folder = folder
        self.tracker: Tracker | None = None
        self.summary: dict[str, Any] = {
            "slice": spec.shape.name,
            "emulated": False,
            "hosts": spec.num_hosts,
            "devices": spec.num_devices,
            "steps": 0,
            "restarts": 0,
        }
        self._observer = observer
        tags = {"slice": spec.shape.name, "hosts": spec.num_hosts, "devices": spec.num_devices, **_version_tags()}
        folder.emit("run_started", params=params, tags={**tags, **_origin_tags(source), "framework": spec.framework})

    def track(self, tracker: Tracker) -> None:
        """The tracker reads the folder from the start, so it may begin late."""
        self.tracker = tracker
        tracker.start()

    def placed(self, shape: SliceShape, emulated: bool) -> None:
        self.summary |= {"emulated": emulated, "hosts": self.summary["devices"] // shape.devices_per_host}
        tags = {"emulated": str(emulated).lower(), "topology": shape.topology_name, "hosts": self.summary["hosts"]}
        self.folder.emit("slice_reserved", tags=tags)

    def end(self, outcome: Outcome, stopped_by: signal.Signals | None) -> None:
        findings = list(outcome.findings)
        if outcome.exit_code == INTERRUPTED and stopped_by in (signal.SIGTERM, signal.SIGHUP):
            summary = f"the driver received {stopped_by.name}"
            findings.append(Diagnosis(Cause.PREEMPTED, summary, f"{setting('Run the command again')}."))
        findings += [warning for warning in self._observer.warnings if warning not in findings]
        self.summary |= {"status": outcome.status, **findings_json(findings)}
        if outcome.message and not outcome.findings:
            self.summary["message"] = outcome.message
        # First without waiting for MLflow, in case this process is given no time.
        self.folder.write_summary({**self.summary, "mlflow_run_id": self.tracker and self.tracker.run_id})
        if self.tracker:
            self.folder.write_summary(
                {**self.summary, "mlflow_run_id": self.tracker.wait_for_run_id(_RUN_ID_TIMEOUT_S)}
            )
        tags = {"cause": self.summary["diagnosis"]["cause"] if self.summary["diagnosis"] else "none"}
        self.folder.emit("run_ended", status=outcome.status, tags=tags, artifacts=["run.log", "summary.json"])
        terminal = self._observer.terminal
        if self.tracker:
            self.tracker.close()
            terminal.say("MLflow: " + self.tracker.where().replace("\n", "\n        "))

    def abandon(self) -> NoReturn:
        """For a second Ctrl-C. Runtimes, emulator and tracker all see this process go, and clean up after it."""
        self._observer.terminal.end_progress()
        if self.folder.status is None:
            ending: dict[str, Any] = {"status": "interrupted", "diagnosis": None, "findings": []}
            run_id = self.tracker and self.tracker.run_id
            self.folder.write_summary({**ending, **self.summary, "mlflow_run_id": run_id})
        for writes in (self.folder.writes, self._observer.terminal.writes):
            writes.drain(_LAST_WRITES_S)
        os._exit(INTERRUPTED)
