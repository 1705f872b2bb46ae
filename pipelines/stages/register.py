"""The stage that makes the trained model a version in MLflow's registry."""

import re
import shlex
from pathlib import Path

from pipelines.job import Job
from pipelines.serving.stored import MLMODEL, WEIGHTS, Architecture, Manifest
from pipelines.workloads.lm_config import ModelConfig
from tpu_ray import GangError
from tpu_ray.core import Cause, Diagnosis, size
from tpu_ray.core.files import link_or_copy, replacing, tree_bytes

# Their weights are fetched a block at a time. An `export` would gather the optimizer's state too, on one host.
_REFERENCE = {
    "pipelines.workloads.jax_lm.JaxLm": ("jax_lm", "params/"),
    "pipelines.workloads.torch_lm.TorchLm": ("torch_lm", "model/"),
}


def register(job: Job) -> str:
    summary, folder, target = job.record.summary, job.folder / "model", job.prepared.recipe.target
    if target in _REFERENCE:
        assert job.prepared.corpus
        config = ModelConfig.from_dict(job.prepared.recipe.arguments["model"])
        num_bytes = 4 * config.num_weights(job.prepared.corpus.vocab_size)
    elif "model" in summary:
        num_bytes = tree_bytes(folder)
    else:
        return "skipped: nothing to register, as the workload has no `export` that writes files"
    if num_bytes > job.config.register.max_gib * 2**30:
        return (
            f"skipped: the model takes {size(num_bytes)}, and register.max_gib is {job.config.register.max_gib:g}. "
            f"It is in {summary.get('model') or summary['checkpoint_dir'] or summary['weights']}"
        )

    assert job.training
    assert job.record.tracker
    name = job.config.register.name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", target.rpartition(".")[2]).lower()
    try:
        manifest = _store_reference(job, config, folder) if target in _REFERENCE else _describe_export(folder)
        job.record.tracker.register(folder, name, job.training.steps.step, summary["state_digest"])
    except OSError as error:
        fix = f"Make room there, and run the same command with resume={job.folder}."
        raise GangError(
            Diagnosis(Cause.STORAGE_ERROR, f"the model could not be written to {folder}: {error}", fix)
        ) from None
    summary |= {"model": str(folder), "model_uri": None}
    if manifest:
        summary["serve_command"] = _serve_command(str(folder))
    if job.config.pipeline.stages.index("register") == len(job.config.pipeline.stages) - 1:
        job.session.release()  # The slice is paid by the hour, and the rest needs only MLflow.
    job.record.tracker.wait_for_registration(num_bytes)
    return note_registration(job) or f"{name} is not in MLflow yet. It is safe in {folder}"


def note_registration(job: Job) -> str | None:
    """Puts the model's URI in the summary, once MLflow has given it one."""
    summary, tracker = job.record.summary, job.record.tracker
    if tracker and tracker.model_uri:
        summary["model_uri"] = tracker.model_uri
        if "serve_command" in summary:
            summary["serve_command"] = _serve_command(tracker.model_uri, "--tracking-uri", tracker.store)
        return tracker.model_uri
    return None


def _serve_command(*arguments: str) -> str:
    return shlex.join(["python", "-m", "pipelines.serve", *arguments])


def _store_reference(job: Job, config: ModelConfig, folder: Path) -> Manifest:
    """The folder appears whole or not at all."""
    (kind, prefix), training = _REFERENCE[job.prepared.recipe.target], job.training
    assert training
    architecture = Architecture(
        config.num_layers, config.num_heads, config.num_kv_heads, config.rope_base, config.compute_dtype
    )
    manifest = Manifest(kind, config.seq_len, architecture)
    with replacing(folder) as draft:
        draft.mkdir()
        if fetched := job.record.summary.get("weights"):
            link_or_copy(fetched, str(draft / WEIGHTS))
        else:
            training.fetch_weights(prefix, draft / WEIGHTS)
        manifest.write(draft)
    return manifest


def _describe_export(folder: Path) -> Manifest | None:
    """An export that is an MLflow model already is registered as it is."""
    manifest = None if (folder / MLMODEL).exists() else Manifest.of_hugging_face(folder)
    if manifest:
        manifest.write(folder)
    return manifest
