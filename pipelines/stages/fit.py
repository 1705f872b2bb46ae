"""The stage that asks the TPU compiler whether the job fits. It needs no cluster."""

from typing import Any

from pipelines.job import Job
from tpu_ray.diagnosis.finding import GangError
from tpu_ray.fit.predict import predict
from tpu_ray.fit.search import largest_batch, smallest_slices


def fit(job: Job) -> str:
    prepared, spec, plan = job.prepared, job.prepared.spec, job.prepared.plan
    recipe, summary = prepared.recipe_with(prepared.corpus), job.record.summary
    common: dict[str, Any] = {
        "sharded": plan.sharded,
        "seed": plan.seed,
        "num_slices": spec.num_slices,
        "python": spec.python,
        "env": spec.env,
        "timeout_s": spec.timeouts.slow_phase_s,
    }
    found, batch_size = None, plan.batch_size
    if job.config.fit.search == "batch":
        found = largest_batch(recipe, spec.shape, progress=job.say, **common)
        summary["largest_batch"] = found and found.batch_size
        batch_size = spec.num_devices
    elif job.config.fit.search == "slice":
        slices = smallest_slices(recipe, batch_size=batch_size, progress=job.say, **common)
        summary["smallest_slices"] = {generation: own and own.to_json() for generation, own in slices.items()}
        job.say("\n".join(f"{generation}: {own or 'no slice fits this batch.'}" for generation, own in slices.items()))
    if found is None:
        job.say(f"{'Compiling the step' if recipe.framework == 'jax' else 'Sizing the state'} for {spec.shape.name}")
        found = predict(recipe, spec.shape, batch_size=batch_size, framework=recipe.framework, **common)
    job.say(found.table())
    summary["fit"] = found.to_json()
    job.log_metrics({"fit/bytes_needed": found.bytes_needed, "fit/bytes_limit": found.bytes_limit})
    if too_big := found.diagnosis():
        raise GangError(too_big)
    return str(found)
