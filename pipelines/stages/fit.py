"""The stage that asks the TPU compiler whether the job fits. It needs no cluster."""

from pipelines.job import Job
from tpu_ray import GangError
from tpu_ray.app import FitSpec, largest_batch, predict, smallest_slices


def fit(job: Job) -> str:
    prepared, gang, train = job.prepared, job.prepared.spec, job.prepared.train
    recipe, summary = prepared.recipe_with(prepared.corpus), job.record.summary
    spec = FitSpec(
        recipe,
        sharded=train.sharding == "fsdp",
        mesh=train.mesh,
        framework=recipe.framework,
        seed=train.seed,
        num_slices=gang.num_slices,
        python=gang.python,
        env=gang.env,
        timeout_s=gang.timeouts.slow_phase_s,
    )
    found, batch_size = None, train.batch_size
    if job.config.fit.search == "batch":
        found = largest_batch(spec, gang.shape, job.say)
        summary["largest_batch"] = found and found.batch_size
        batch_size = spec.layout(gang.shape).row_parts
    elif job.config.fit.search == "slice":
        slices = smallest_slices(spec, batch_size, job.say)
        summary["smallest_slices"] = {generation: own and own.to_json() for generation, own in slices.items()}
        job.say("\n".join(f"{generation}: {own or 'no slice fits this batch.'}" for generation, own in slices.items()))
    if found is None:
        job.say(f"{'Compiling the step' if recipe.framework == 'jax' else 'Sizing the state'} for {gang.shape.name}")
        found = predict(spec, gang.shape, batch_size)
    job.say(found.table())
    summary["fit"] = found.to_json()
    job.log_metrics({"fit/bytes_needed": found.bytes_needed, "fit/bytes_limit": found.bytes_limit})
    if too_big := found.diagnosis():
        raise GangError(too_big)
    return str(found)
