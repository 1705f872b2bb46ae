"""The cause and fix for the logs of a job."""

import re
from pathlib import Path
from typing import IO

from tpu_ray.core.errors import Cause, Diagnosis, Severity
from tpu_ray.diagnosis.known_errors.fixes import FIXES
from tpu_ray.diagnosis.logs.entries import printed_text
from tpu_ray.diagnosis.logs.files import LogFiles
from tpu_ray.diagnosis.logs.windows import windows
from tpu_ray.diagnosis.signatures import diagnose

# A process's rank is not its host's.
_HOST_IN_NAME = re.compile(r"(?:(?<![a-z])(?:host|worker)[-_]?|-w-)(\d{1,4})(?![a-z\d-])")


def explain(*logs: IO[bytes] | Path) -> list[Diagnosis]:
    """The first cause, then the others found. Never empty."""
    files = LogFiles(logs)
    parts = ((_prefix(name), window) for name, text in files.texts() for window in windows(printed_text(text)))
    findings = diagnose(parts) or [Diagnosis(Cause.UNKNOWN, "No known error is in this log.", FIXES[Cause.UNKNOWN])]
    if files.damage:
        summary = "A packed file is damaged, so only the part before the damage was read."
        fix = "Copy the log again, and check it with `gzip -t FILE` or `unzip -t FILE`."
        evidence = "\n".join(files.damage)
        findings.append(Diagnosis(Cause.UNKNOWN, summary, fix, evidence=evidence, severity=Severity.WARNING))
    return findings


def _prefix(name: str) -> str:
    if numbers := _HOST_IN_NAME.findall(name):
        return f"[host {int(numbers[-1])}] "
    return name and f"{name}: "
