"""The stages that look before anything is spent on training."""

from pipelines.job import Job
from tpu_ray.app import measure, memory_metrics, prove_collective, prove_shared, totals
from tpu_ray.core import size
from tpu_ray.core.files import is_remote


def preflight(job: Job) -> str:
    warnings = job.controller.check().findings
    lineage = job.prepared.lineage
    if job.prepared.trains and lineage.dir_was_given:
        prove_shared(
            job.started_controller if is_remote(lineage.checkpoint_dir) else job.controller, lineage.checkpoint_dir
        )
    return f"{job.controller.num_hosts} host(s) checked" + (f", {len(warnings)} warning(s)" if warnings else "")


def init(job: Job) -> str:
    return prove_collective(job.started_controller)


def memory(job: Job) -> str:
    report = measure(job.started_controller, job.prepared.probe_bytes)
    job.say(report.table())
    job.record.folder.write_text("memory.txt", report.table(whole=True) + "\n")
    job.observer.event("memory", step=0, metrics=memory_metrics(report.devices), artifacts=["memory.txt"])
    total = job.record.summary["memory"] = totals(report.devices)
    return f"{size(total['bytes_used'])} used of {size(total['bytes_limit'])}" + " (emulated)" * report.emulated
