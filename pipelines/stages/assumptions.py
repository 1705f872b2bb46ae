"""The stage that tries what tpu_ray assumes about real TPUs on the slice at hand."""

import json
from collections import Counter
from dataclasses import asdict

from pipelines.job import Job
from tpu_ray import GangError
from tpu_ray.app import JUDGEMENTS, Seen, Verdict, judge, look_at_hosts, try_runtimes
from tpu_ray.core import SCREEN_COLUMNS, Cause, Diagnosis, clipped, columns, redact_tree
from tpu_ray.core.files import is_remote

_RECORD = "assumptions.json"
_FORMAT_VERSION = 1


def assumptions(job: Job) -> str:
    job.say("Trying the assumptions. This starts the runtimes several times, and kills one on purpose.")
    location = job.prepared.lineage.checkpoint_dir
    seen = look_at_hosts(job.controller, location if is_remote(location) else None)
    try:
        try_runtimes(job.controller, seen)
    finally:
        verdicts = [judge(judgement, seen) for judgement in JUDGEMENTS]
        _report(job, seen, verdicts)
    if broken := [verdict for verdict in verdicts if verdict.result == "does not hold"]:
        summary = f"{len(broken)} of tpu_ray's assumptions do not hold on this slice" + " (emulated)" * seen.emulated
        fix = f"See in docs/assumptions.md what rests on them, and send us {job.folder / _RECORD} and run.log."
        evidence = "\n".join(f"{verdict.assumption}: {verdict.detail}" for verdict in broken)
        raise GangError(Diagnosis(Cause.UNKNOWN, summary, fix, evidence=evidence))
    counts = Counter(verdict.result for verdict in verdicts)
    return f"{counts['holds']} hold, {counts['not checked']} not checked" + " (emulated)" * seen.emulated


def _report(job: Job, seen: Seen, verdicts: list[Verdict]) -> None:
    python = seen.facts[0].python
    failures = {name: trial for name, trial in vars(seen).items() if isinstance(trial, Diagnosis)}
    record = {
        "version": _FORMAT_VERSION,
        "slice": seen.shape.name,
        "topology": seen.shape.topology_name,
        "num_slices": seen.num_slices,
        "emulated": seen.emulated,
        "framework": seen.framework,
        "packages": {"python": python.version} | {name: each.version for name, each in python.packages.items()},
        "assumptions": [asdict(verdict) for verdict in verdicts],
        "failures": {name: trial.to_json() for name, trial in failures.items() if name != "unknown_flag"},
    }
    record = redact_tree(record)
    job.record.folder.write_text(_RECORD, json.dumps(record, indent=2) + "\n")
    job.observer.event("assumptions", artifacts=[_RECORD])
    table = columns([[" ".join(cell.split()) for cell in row.values()] for row in record["assumptions"]])
    job.say("\n".join(clipped(line, SCREEN_COLUMNS) for line in table.splitlines()))
    if seen.emulated:
        job.say("This slice is emulated, so the result proves nothing about a TPU.")
    job.say(f"Record: {job.folder / _RECORD}")
