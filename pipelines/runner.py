"""One run of the pipeline, from its config to its exit code."""

import logging
import time
from dataclasses import asdict
from functools import partial
from pathlib import Path

from omegaconf import DictConfig

from pipelines import validation
from pipelines.job import Job
from pipelines.preparation import prepare
from pipelines.saved_config import logged_params, save_config
from pipelines.stages import Stage, find_stage
from pipelines.stages.register import note_registration
from pipelines.sweep import CheckpointFolders
from tpu_ray.app import (
    Outcome,
    RunFolder,
    Session,
    ShippedCode,
    Terminal,
    caught,
    git_tags,
    ray_job_warnings,
    resolve_tracking_uri,
    sqlite_file,
    warnings_shown,
)
from tpu_ray.core import Cause, redact_tree, remember_all, secrets_in_config

_WITHOUT_CLUSTER = ("fit",)


def run_pipeline(
    raw: DictConfig, run_dir: Path, overrides: list[str], terminal: Terminal, sweep_job: int | None = None
) -> int:
    with terminal.writes.in_background(), warnings_shown(terminal, "tpu_ray", "pipelines"):
        with caught(terminal) as refusal:
            if sweep_job is not None:
                CheckpointFolders.separate(raw, sweep_job)
            config = validation.typed(raw)
            remember_all(secrets_in_config(asdict(config)))
            stages = [(name, find_stage(name)) for name in config.pipeline.stages]
            prepared = prepare(config, run_dir, overrides, terminal)
            folder = RunFolder(run_dir)
            store = sqlite_file(resolve_tracking_uri(config.mlflow.tracking_uri))
            for warning in ray_job_warnings(folder.path, store, saves=prepared.trains):
                terminal.warn(warning)
        if refusal.exit_code:
            return refusal.exit_code

        logged = redact_tree(asdict(config))
        session = Session(
            terminal,
            folder,
            prepared.spec,
            config.cluster,
            source="pipelines.run",
            params=logged_params(logged, raw),
            shown="everything" if config.verbose else "nothing",
            dashboard=True,
        )
        save_config(folder, logged, overrides)
        folder.emit("source_found", tags=git_tags(prepared.recipe.folder))
        session.observer.listeners["code"] = ShippedCode(folder, prepared.recipe.folder).keep
        job = Job(prepared, session)
        with session.running(partial(_conclude, job)) as outcome:
            _record_data(job)
            if prepared.lineage.settled or not prepared.trains:
                job.track()
            for name, stage in stages:
                _run_stage(job, name, stage)
        return outcome.exit_code


def _record_data(job: Job) -> None:
    """The terminal has had it before there was a cluster."""
    if lines := job.prepared.data_report:
        job.record.summary["data"] = list(lines)
        logging.getLogger("pipelines").info("%s", "\n".join(lines))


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


def _conclude(job: Job, outcome: Outcome) -> None:
    summary, terminal = job.record.summary, job.observer.terminal
    if training := job.training:
        summary |= {"restarts": training.recovery.restarts, "goodput_s": job.goodput.seconds}
        job.log_metrics({**job.goodput.metrics(), "restarts": training.recovery.restarts}, training.steps.step)
    with caught(terminal):
        job.track()
    job.session.end(outcome)
    if "model_uri" in summary:
        _show_model(job)
    if "profile_command" in summary:
        terminal.say(f"To open the profile: {summary['profile_command']}")
    job.session.show_dashboard()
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
