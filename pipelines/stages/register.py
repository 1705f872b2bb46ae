"""The stage that makes the trained model a version in MLflow's registry."""

import os
import re
import shlex
from contextlib import suppress

from pipelines.data.corpus import Corpus
from pipelines.job import Job
from pipelines.serving.stored import WEIGHTS, Architecture, Manifest, describe_export
from pipelines.workloads.lm_config import ModelConfig
from tpu_ray import GangError
from tpu_ray.core import Cause, Diagnosis
from tpu_ray.core.files import is_remote, link_or_copy, remove, replacing, tree_bytes

# Their weights are fetched a block at a time. An `export` would gather the optimizer's state too, on one host.
_REFERENCE = {
    "pipelines.workloads.jax_lm.JaxLm": ("jax_lm", "params/"),
    "pipelines.workloads.torch_lm.TorchLm": ("torch_lm", "model/"),
}


def register(job: Job) -> str:
    summary, folder, target = job.record.summary, job.folder / "model", job.prepared.recipe.target
    if target not in _REFERENCE and "model" not in summary:
        return "skipped: nothing to register, as the workload has no `export` that writes files"
    training, tracker = job.training, job.record.tracker
    assert training
    assert tracker
    name = job.config.register.name or re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", target.rpartition(".")[2]).lower()
    try:
        can_serve = _store_reference(job) if target in _REFERENCE else _describe_export(job)
        location: str = summary["model"]
        is_own = location == str(folder)
        is_uploaded = is_own and tree_bytes(folder) <= job.config.register.max_gib * 2**30
        step, digest = training.steps.step, summary["state_digest"]
        tracker.register(folder if is_own else location, name, step, digest, by_location=not is_uploaded)
    except OSError as error:
        fix = f"Make room there, and run the same command with resume={job.folder}."
        raise GangError(Diagnosis(Cause.STORAGE_ERROR, f"the model could not be written: {error}", fix)) from None
    summary["model_uri"] = None
    if can_serve:
        summary["serve_command"] = _serve_command(location)
    if not is_uploaded:
        job.say(f"The model is larger than register.max_gib, so it is registered by its location. Keep {location}")
    if job.config.pipeline.stages.index("register") == len(job.config.pipeline.stages) - 1:
        job.session.release()  # The slice is paid by the hour, and the rest needs only MLflow.
    tracker.wait_for_registration(tree_bytes(folder) if is_uploaded else 0)
    return note_registration(job) or f"{name} is not in MLflow yet. It is safe in {location}"


def note_model(job: Job, location: str) -> None:
    """The run folder's model/ leads to it, wherever on this machine it is, and never to an earlier launch's."""
    job.record.summary["model"], folder = location, job.folder / "model"
    if location != str(folder):
        with suppress(OSError):
            remove(folder)
            if os.path.isdir(location):
                folder.symlink_to(location)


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


def _store_reference(job: Job) -> bool:
    """True if it can be served, which takes knowing what its tokens stand for."""
    (kind, prefix), training, corpus = _REFERENCE[job.prepared.recipe.target], job.training, job.prepared.corpus
    assert training
    assert isinstance(corpus, Corpus)
    config = ModelConfig.from_dict(job.prepared.recipe.arguments["model"])
    architecture = Architecture(
        config.num_layers, config.num_heads, config.num_kv_heads, config.rope_base, config.compute_dtype
    )

    def write(location: str) -> None:
        if fetched := job.record.summary.get("weights"):
            link_or_copy(fetched, f"{location}/{WEIGHTS}")
        else:
            training.fetch_weights(prefix, f"{location}/{WEIGHTS}")
        if not corpus.is_tokenized_elsewhere:
            Manifest(kind, config.seq_len, architecture).write(location)

    shared, saved = training.shared_model_location, job.record.summary["checkpoint_dir"]
    is_large = 4 * config.num_weights(corpus.vocab_size) > job.config.register.max_gib * 2**30
    if is_large and shared and (is_remote(shared) or os.path.isdir(saved)):
        write(shared)
        note_model(job, shared)
    else:
        with replacing(job.folder / "model") as draft:  # It appears whole or not at all.
            draft.mkdir()
            write(str(draft))
        note_model(job, str(job.folder / "model"))
    return not corpus.is_tokenized_elsewhere


def _describe_export(job: Job) -> bool:
    """Only the hosts are sure to see shared storage."""
    if (location := job.record.summary["model"]) == str(job.folder / "model"):
        return describe_export(location)
    return bool(job.controller.run_on_host(0, describe_export, location))
