"""The cause and fix for a pasted log."""

from typing import BinaryIO

from tpu_ray.core.errors import Cause, Diagnosis, Severity
from tpu_ray.diagnosis.known_errors.fixes import FIXES
from tpu_ray.diagnosis.logs.windows import Log
from tpu_ray.diagnosis.signatures import diagnose


def explain(stream: BinaryIO) -> list[Diagnosis]:
    """The first cause, then the others found. Never empty."""
    log = Log(stream)
    findings = diagnose(log.windows()) or [
        Diagnosis(Cause.UNKNOWN, "No known error is in this log.", FIXES[Cause.UNKNOWN])
    ]
    if log.damage:
        summary = "The gzip data is damaged, so only the part before the damage was read."
        fix = "Copy the log again, and check it with `gzip -t FILE`."
        findings.append(Diagnosis(Cause.UNKNOWN, summary, fix, evidence=log.damage, severity=Severity.WARNING))
    return findings
