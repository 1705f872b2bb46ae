"""The stages that train and evaluate."""

import hashlib
import json
import math
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from pipelines.data.delivery import deliver
from pipelines.job import Job
from pipelines.preparation import bytes_progress
from pipelines.recipe import Recipe
from pipelines.serving.stored import mlflow_model_problem
from tpu_ray.checkpoint.identity import storable
from tpu_ray.checkpoint.manager import CheckpointManager
from tpu_ray.checkpoint.sharing import hosts_see_drivers_folder, prove_shared
from tpu_ray.core.errors import Cause, Diagnosis, GangError, Severity
from tpu_ray.tracking.memory_chart import draw_memory
from tpu_ray.training.controller import TrainController
from tpu_ray.training.export import fetch_export, fetch_weights
from tpu_ray.training.export_checks import broken_export
from tpu_ray.training.worker_group import TrainWorkerGroup

_CANNOT_RESUME = Diagnosis(
    Cause.STORAGE_NOT_SHARED,
    "the hosts share no folder, so this run keeps no checkpoints and can't resume. Its final weights go to the driver",
    "Set checkpoint.dir to a gs:// URL, or to a folder that every host mounts.",
    severity=Severity.WARNING,
)


def train(job: Job) -> str:
    training, summary = _training(job), job.record.summary

    def keep_weights(workers: TrainWorkerGroup) -> None:
        if summary["checkpoint_dir"] is None and training.step:
            fetch_weights(workers, training.checksums, job.folder / "weights.npz")
            summary["weights"] = str(job.folder / "weights.npz")

    def deliver_results(workers: TrainWorkerGroup) -> None:
        keep_weights(workers)
        if fetch_export(workers, job.folder / "model"):
            if problem := mlflow_model_problem(job.folder / "model"):
                raise broken_export(problem)
            summary["model"] = str(job.folder / "model")
            job.say(f"The trained model is in {summary['model']}")

    with _recorded(job, training):
        training.finish(deliver_results, before_stopping=keep_weights)
    summary["state_digest"] = hashlib.sha256(json.dumps(training.checksums, sort_keys=True).encode()).hexdigest()
    if training.memory.history:
        with suppress(OSError):  # A picture is not worth a run.
            draw_memory(training.memory.history[-1], job.folder / "memory.png")
            job.observer.event("memory_drawn", artifacts=["memory.png"])
    loss = "" if training.log.loss is None else f", loss {training.log.loss:.4f}"
    return f"{training.step} steps{loss}; weights in {summary['checkpoint_dir'] or summary['weights']}"


def evaluate(job: Job) -> str:
    training = _training(job)
    with _recorded(job, training):
        metrics = job.record.summary["eval"] = training.evaluate()
    if not metrics:
        return "skipped: the workload has no `evaluate`, or train.eval_batches is 0"
    logged = {f"eval/{name}": value for name, value in metrics.items()}
    line = "held-out " + ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
    if corpus := job.prepared.corpus:
        logged["eval/unigram_entropy"] = job.record.summary["unigram_entropy"] = corpus.unigram_entropy
        line += f"; the corpus's unigram entropy is {corpus.unigram_entropy:.4f}"
    job.log_metrics(logged, training.step)
    if not math.isfinite(metrics.get("loss", 0)):
        summary, fix = f"the held-out loss is {metrics['loss']}", "Check the held-out data, and try the model."
        job.observer.warning(Diagnosis(Cause.DIVERGED, summary, fix, severity=Severity.WARNING))
    return line


@contextmanager
def _recorded(job: Job, training: TrainController) -> Iterator[None]:
    try:
        yield
    except GangError as error:
        if error.diagnosis.cause is not Cause.DIVERGED:
            raise
        raise GangError(replace(error.diagnosis, fix=_fix_for_divergence(job))) from None
    finally:
        job.observer.terminal.end_progress()
        job.record.summary |= {"steps": training.step, "loss": training.log.loss}


def _fix_for_divergence(job: Job) -> str:
    rates = {
        key: value
        for key, value in storable(job.prepared.settings).items()
        if key.endswith((".lr", "_lr", "learning_rate")) and isinstance(value, int | float)
    }
    overrides = [f"{key}={value / 10:g}" for key, value in rates.items()] or ["KEY=VALUE"]
    if job.record.summary["checkpoint_dir"]:
        keys = dict.fromkeys([*job.config.resume_allow, *(rates or ["KEY"])])
        overrides += [f"resume={job.folder}", f"resume_allow=[{','.join(keys)}]"]
    return (
        "Check the data, and set train.max_bad_steps if the workload skips such steps on purpose. "
        f"To go on with a lower learning rate, add: {shlex.join(overrides)}"
    )


def _training(job: Job) -> TrainController:
    if job.training is None:
        plan, controller = job.prepared.plan, job.started_controller
        checkpoints = _open_checkpoints(job)
        job.training = TrainController(
            controller, plan, partial(_place_workload, job), checkpoints, job.goodput, job.interrupts, job.lose_host
        )
        job.observer.listeners["step"] = partial(_show_step, job)
        job.observer.listeners["settings_changed"] = partial(_note_changes, job)
        job.observer.listeners["restored"] = lambda step: job.say(f"Continuing from the checkpoint of step {step}")
    return job.training


def _open_checkpoints(job: Job) -> CheckpointManager | None:
    prepared, lineage, config = job.prepared, job.prepared.lineage, job.config.checkpoint
    checkpoints = None
    if lineage.dir_was_given or hosts_see_drivers_folder(job.controller, lineage.checkpoint_dir):
        checkpoints = CheckpointManager(job.controller, lineage.checkpoint_dir, config.every, config.keep)
        lineage.run_key = checkpoints.open(lineage.claim(prepared.settings, prepared.plan.steps))
    else:
        job.observer.warning(_CANNOT_RESUME)
    job.record.summary["checkpoint_dir"] = checkpoints and checkpoints.location
    lineage.save(job.record.folder, prepared.spec.shape.name, keeps_checkpoints=bool(checkpoints))
    job.track()
    return checkpoints


def _place_workload(job: Job) -> Recipe:
    controller, corpus = job.controller, job.prepared.corpus
    if location := job.record.summary["checkpoint_dir"]:
        prove_shared(controller, location)
    if corpus:
        progress = bytes_progress(job.observer.terminal, "Shipping the corpus")
        # Emulated hosts could read the driver's disk, but real ones can't.
        corpus = deliver(corpus, controller.run, progress, ship=controller.slices[0].emulated)
        job.observer.terminal.end_progress()
    model_copy = None
    if model := job.prepared.pretrained:
        model_copy = model.deliver(controller.run, bytes_progress(job.observer.terminal, "Shipping the model"))
        job.observer.terminal.end_progress()
    return job.prepared.recipe_with(corpus, model_copy)


def _note_changes(job: Job, changes: dict[str, tuple[Any, Any]], **others: Any) -> None:
    job.record.summary["settings_changed"] = {key: {"was": was, "now": now} for key, (was, now) in changes.items()}


def _show_step(job: Job, step: int, metrics: dict[str, float], **others: Any) -> None:
    total = job.prepared.plan.steps
    job.record.summary["steps"] = step
    job.observer.terminal.progress("train", step, total, f"step {step}/{total}, loss {metrics['train/loss']:.4f}")
