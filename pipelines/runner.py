"""One run of the pipeline, from its config to its exit code."""

import logging
import time
from contextlib import closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import NoReturn

from omegaconf import DictConfig

from pipelines import validation
from pipelines.job import Job
from pipelines.preparation import prepare
from pipelines.saved_config import logged_params, save_config, secrets_in_config
from pipelines.stages import Stage, find_stage
from pipelines.stages.register import note_registration
from tpu_ray.core.errors import Cause, Diagnosis
from tpu_ray.core.redaction import redact_tree, remember_all
from tpu_ray.core.signals import Interrupts
from tpu_ray.gang.controller import GangController
from tpu_ray.tracking.mlflow.uri import resolve_tracking_uri, sqlite_file
from tpu_ray.tracking.observer import TerminalObserver
from tpu_ray.tracking.outcome import Outcome, caught, fail_and_exit, warnings_shown
from tpu_ray.tracking.ray_job import ray_job_warnings
from tpu_ray.tracking.record import RunRecord
from tpu_ray.tracking.run_folder import RunFolder
from tpu_ray.tracking.terminal import Terminal

_WITHOUT_CLUSTER = ("fit",)
# Ray ends every process a minute after the head has gone.
_SAVE_WITHOUT_HEAD_S = 30


def run_pipeline(raw: DictConfig, run_dir: Path, overrides: list[str], terminal: Terminal) -> int:
    with terminal.writes.in_background(), warnings_shown(terminal, "tpu_ray", "pipelines"):
        with caught(terminal) as refusal:
            config = validation.typed(raw)
            remember_all(secrets_in_config(asdict(config)))
            run_dir_was_given = any(text.lstrip("+").startswith("hydra.run.dir=") for text in overrides)
            stages = [(name, find_stage(name)) for name in config.pipeline.stages]
            prepared = prepare(config, run_dir, run_dir_was_given, terminal)
            folder = RunFolder(run_dir)
            store = sqlite_file(resolve_tracking_uri(config.mlflow.tracking_uri))
            for warning in ray_job_warnings(folder.path, store, saves=prepared.trains):
                terminal.warn(warning)
        if refusal.exit_code:
            return refusal.exit_code

        observer = TerminalObserver(terminal, folder, "everything" if config.verbose else "nothing")
        shown = redact_tree(asdict(config))
        record, interrupts = RunRecord(folder, observer, prepared.spec, logged_params(shown, raw)), Interrupts()
        save_config(folder, shown, overrides)
        job = Job(prepared, record, observer, interrupts)
        job.on_head_lost = partial(_end_without_head, job)
        with folder.writes.in_background(), folder.capture_logs(), interrupts.installed(record.abandon):
            with caught(terminal) as outcome, closing(job):
                if prepared.lineage.settled or not prepared.trains:
                    job.track()
                for name, stage in stages:
                    _run_stage(job, name, stage)
            # The run is over, and a signal now would only make its record untrue.
            with interrupts.deferred(terminal.say):
                _conclude(job, outcome)
        return outcome.exit_code


def _run_stage(job: Job, name: str, stage: Stage) -> None:
    if name not in _WITHOUT_CLUSTER:
        _ = job.controller  # Waiting for a slice is not the stage's time.
    began = time.monotonic()
    line = stage(job)
    seconds = job.record.summary.setdefault("stage_s", {})[name] = time.monotonic() - began
    job.observer.event("stage_finished", stage=name, seconds=seconds, metrics={f"stage/{name}_s": seconds})
    text = f"[{name}] {'done' if line is None else line} ({seconds:.1f} s)"
    logging.getLogger("pipelines").info("%s", text)
    job.observer.terminal.say(text, "bold")


def _end_without_head(job: Job, controller: GangController, lost: Diagnosis) -> NoReturn:
    """The hosts can still be reached for a while, which is enough for a save."""
    if job.training:
        job.training.halt(lost, _SAVE_WITHOUT_HEAD_S)
    controller.abort(lost)
    job.dashboard = None
    fail_and_exit(job.observer.terminal, lost, partial(_conclude, job))


def _conclude(job: Job, outcome: Outcome) -> None:
    summary, terminal = job.record.summary, job.observer.terminal
    if training := job.training:
        summary |= {"restarts": training.recovery.restarts, "goodput_s": job.goodput.seconds}
        job.log_metrics({**job.goodput.metrics(), "restarts": training.recovery.restarts}, training.step)
    with caught(terminal):
        job.track()
    job.record.end(outcome, job.interrupts.received)
    if "model_uri" in summary:
        _show_model(job)
    if job.dashboard and (job.pod or not job.started_ray):  # A single host's own Ray ends with the run.
        kept_up = " (gone with the emulated pod; `tpu-ray emulate` keeps one up)" if job.pod else ""
        terminal.say(f"Dashboard: {job.dashboard}{kept_up}")
    terminal.say(f"Run folder: {job.folder}")
    diverged = any(finding.cause is Cause.DIVERGED for finding in outcome.findings)  # Its fix says how to go on.
    if outcome.exit_code and summary.get("checkpoint_dir") and summary["steps"] and not diverged:
        terminal.say(f"To continue from the last checkpoint, add: resume={job.folder}")


def _show_model(job: Job) -> None:
    summary, terminal, tracker = job.record.summary, job.observer.terminal, job.record.tracker
    if tracker and not summary["model_uri"] and note_registration(job):  # MLflow came back after the stage.
        job.record.folder.write_summary({**summary, "mlflow_run_id": tracker.run_id})
    terminal.say(f"Model: {summary['model_uri'] or summary['model']}")
    if "serve_command" in summary:
        terminal.say(f"To serve it: {summary['serve_command']}")
