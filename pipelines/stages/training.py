"""The stages that train and evaluate."""

import math
import shlex
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pipelines.data.corpus import Corpus
from pipelines.data.delivery import deliver
from pipelines.job import Job
from pipelines.preparation import FINETUNE, HF_CAUSAL_LM, bytes_progress
from pipelines.recipe import Recipe
from pipelines.serving.stored import mlflow_model_problem
from pipelines.stages.register import note_model
from pipelines.validation import goes_to_unity_catalog
from pipelines.workloads.hf_architecture import transformer_config
from pipelines.workloads.hf_config import FineTuning
from tpu_ray import GangError
from tpu_ray.app import (
    TrainContext,
    TrainController,
    broken_export,
    describe_evaluation,
    describe_restore,
    draw_memory,
    hosts_see_drivers_folder,
    storable,
)
from tpu_ray.core import Cause, Diagnosis, Severity

# Ray ends every process a minute after the head has gone.
_SAVE_WITHOUT_HEAD_S = 30
_CANNOT_RESUME = Diagnosis(
    Cause.STORAGE_NOT_SHARED,
    "the hosts share no folder, so this run keeps no checkpoints and can't resume. Its final weights go to the driver",
    "Set checkpoint.dir to a gs:// URL, or to a folder that every host mounts.",
    severity=Severity.WARNING,
)


def train(job: Job) -> str:
    training, summary = _training(job), job.record.summary
    with _recorded(job, training):
        if exported := training.train():
            if problem := mlflow_model_problem(Path(exported), needs_signature=goes_to_unity_catalog(job.config)):
                raise broken_export(problem)
            note_model(job, exported)
            job.say(f"The trained model is in {exported}")
    summary["state_digest"] = training.checker.digest
    if readings := training.steps.memory.history:
        with suppress(OSError):  # A picture is not worth a run.
            draw_memory(readings[-1], job.folder / "memory.png")
            job.observer.event("memory_drawn", artifacts=["memory.png"])
    loss = "" if summary["loss"] is None else f", loss {summary['loss']:.4f}"
    return f"{summary['steps']} steps{loss}; weights in {summary['checkpoint_dir'] or summary['weights']}"


def evaluate(job: Job) -> str:
    training = _training(job)
    with _recorded(job, training):
        metrics = job.record.summary["eval"] = training.evaluate()
    if not metrics:
        return "skipped: the workload has no `evaluate`, or train.eval_batches is 0"
    logged = {f"eval/{name}": value for name, value in metrics.items()}
    line = "held-out " + ", ".join(f"{name} {value:.4f}" for name, value in metrics.items())
    if isinstance(corpus := job.prepared.corpus, Corpus):
        logged["eval/unigram_entropy"] = job.record.summary["unigram_entropy"] = corpus.unigram_entropy
        line += f"; the corpus's unigram entropy is {corpus.unigram_entropy:.4f}"
    job.log_metrics(logged, training.steps.step)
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
        losses = training.steps.losses
        job.record.summary |= {"steps": training.steps.step, "loss": losses[-1] if losses else None}
        if training.weights:
            job.record.summary["weights"] = str(training.weights)


def _fix_for_divergence(job: Job) -> str:
    rates = {
        key: value
        for key, value in storable(job.prepared.settings).items()
        if key.endswith((".lr", "_lr", "learning_rate")) and isinstance(value, int | float)
    }
    if job.prepared.recipe.target == FINETUNE and job.prepared.pretrained:
        settings = FineTuning(**{key: own for key, own in job.prepared.recipe.arguments.items() if key != "model"})
        rates = {"workload.learning_rate": settings.peak_rate(transformer_config(job.prepared.pretrained).width)}
    overrides = [f"{key}={value / 10:g}" for key, value in rates.items()] or ["KEY=VALUE"]
    if job.record.summary["checkpoint_dir"]:
        keys = dict.fromkeys([*job.config.resume_allow, *(rates or ["KEY"])])
        overrides += [f"resume={job.folder}", f"resume_allow=[{','.join(keys)}]"]
    return (
        "Check the data, and set train.max_bad_steps if the workload skips such steps on purpose. "
        f"To go on with a lower learning rate, add: {shlex.join(overrides)}"
    )


def _training(job: Job) -> TrainController:
    """What `tpu_ray.train` runs, kept from stage to stage."""
    if job.training:
        return job.training
    prepared, lineage, session, gang = job.prepared, job.prepared.lineage, job.session, job.started_controller
    is_shared = lineage.dir_was_given or hosts_see_drivers_folder(gang, lineage.checkpoint_dir)
    if not is_shared:
        job.observer.warning(_CANNOT_RESUME)
    config = replace(
        prepared.train, checkpoint_dir=lineage.checkpoint_dir if is_shared else None, output_dir=job.folder
    )
    claim = lineage.claim(prepared.settings, config.steps)
    context = TrainContext(claim, partial(_place_workload, job), session.lose_host, session.interrupts, job.goodput)
    if prepared.recipe.target in (FINETUNE, HF_CAUSAL_LM):
        context.max_fetched_bytes = job.config.register.max_gib * 2**30
        context.microbatches = prepared.recipe.arguments.get("microbatches") or 1
    training = job.training = TrainController(gang, config, context)
    session.save_without_head = partial(training.halt, timeout_s=_SAVE_WITHOUT_HEAD_S)
    if training.checkpoints:
        lineage.run_key = training.checkpoints.run_key
    job.record.summary["checkpoint_dir"] = config.checkpoint_dir
    lineage.save(session.folder, prepared.spec.shape.name, keeps_checkpoints=is_shared)
    job.track()
    job.observer.listeners["step"] = partial(_show_step, job)
    job.observer.listeners["layout"] = lambda text, **others: job.say(text)
    job.observer.listeners["evaluated"] = lambda step, metrics, **others: job.say(describe_evaluation(step, metrics))
    job.observer.listeners["profiled"] = lambda command, **others: job.record.summary.update(profile_command=command)
    job.observer.listeners["settings_changed"] = partial(_note_changes, job)
    job.observer.listeners["restored"] = lambda step, source: job.say(describe_restore(step, source))
    return training


def _place_workload(job: Job) -> Recipe:
    controller, corpus = job.controller, job.prepared.corpus
    if corpus:
        progress = bytes_progress(job.observer.terminal, "Shipping the corpus")
        # Emulated hosts could read the driver's disk, but real ones can't.
        corpus = deliver(corpus, controller.run, progress, ship=controller.emulated)
        job.observer.terminal.end_progress()
    model_copy = None
    if model := job.prepared.pretrained:
        progress = bytes_progress(job.observer.terminal, "Shipping the model")
        model_copy = model.deliver(controller.run, progress, ship=controller.emulated)
        job.observer.terminal.end_progress()
    return job.prepared.recipe_with(corpus, model_copy)


def _note_changes(job: Job, changes: dict[str, tuple[Any, Any]], **others: Any) -> None:
    job.record.summary["settings_changed"] = {key: {"was": was, "now": now} for key, (was, now) in changes.items()}


def _show_step(job: Job, step: int, metrics: dict[str, float], **others: Any) -> None:
    total = job.prepared.train.steps
    job.record.summary["steps"] = step
    job.observer.terminal.progress("train", step, total, f"step {step}/{total}, loss {metrics['train/loss']:.4f}")
