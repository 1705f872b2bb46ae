"""What went wrong, where, and what to do about it."""

import textwrap
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

from tpu_ray.diagnosis import display
from tpu_ray.redaction import redact
from tpu_ray.text import SCREEN_COLUMNS, SCREEN_ROWS, clipped, fitted, height, name_hosts, plain

# Leaves room for what a command prints after a diagnosis.
_ROWS = SCREEN_ROWS - 4
_BRIEF_EVIDENCE_ROWS = 5
_MOST_OTHERS = 6
_WHOLE = "--json, summary.json or the error's `findings`"


class Cause(StrEnum):
    HOST_MISSING = "host_missing"
    SLICE_BUSY = "slice_busy"
    NO_TPU_DRIVER = "no_tpu_driver"
    DEVICE_BUSY = "device_busy"
    VERSION_MISMATCH = "version_mismatch"
    BAD_ENVIRONMENT = "bad_environment"
    NETWORK_BLOCKED = "network_blocked"
    TOPOLOGY_UNAVAILABLE = "topology_unavailable"
    CPU_FALLBACK = "cpu_fallback"
    HOSTS_INDEPENDENT = "hosts_independent"
    PROGRAM_MISMATCH = "program_mismatch"
    HOST_STALLED = "host_stalled"
    HOST_CRASHED = "host_crashed"
    HOST_LOST = "host_lost"
    PREEMPTED = "preempted"
    USER_ERROR = "user_error"
    UNSUPPORTED_CALL = "unsupported_call"
    HBM_EXHAUSTED = "hbm_exhausted"
    HOST_MEMORY_EXHAUSTED = "host_memory_exhausted"
    STORAGE_NOT_SHARED = "storage_not_shared"
    STORAGE_ERROR = "storage_error"
    DIVERGED = "diverged"
    HARDWARE_FAULT = "hardware_fault"
    PEER_FAILED = "peer_failed"
    UNKNOWN = "unknown"


class Severity(StrEnum):
    ERROR = "error"
    WARNING = "warning"


@dataclass(frozen=True)
class Diagnosis:
    cause: Cause
    summary: str
    fix: str
    hosts: list[int] = field(default_factory=list)
    """Ranks at fault. Empty when the evidence points to no host."""
    evidence: str = ""
    alternatives: list[Cause] = field(default_factory=list)
    """Other causes that the evidence allows."""
    severity: Severity = Severity.ERROR
    check: str | None = None
    """The name under which `skip_checks` turns off the check that found this."""
    permanent: bool = False
    """A restart would meet it again, although others of its cause may pass."""

    def __post_init__(self) -> None:
        # These quote hosts' output, and go on to terminals, logs and MLflow.
        for name in ("summary", "fix", "evidence"):
            object.__setattr__(self, name, redact(plain(getattr(self, name))))

    def to_json(self) -> dict[str, Any]:
        return {
            "cause": self.cause.value,
            "hosts": list(self.hosts),
            "summary": self.summary,
            "evidence": self.evidence,
            "fix": self.fix,
            "alternatives": [cause.value for cause in self.alternatives],
            "severity": self.severity.value,
            "check": self.check,
        }

    def __str__(self) -> str:
        # Checks report several things at a time, each with a line for a host. Only a diff needs room.
        return self.shown(0 if self.check and self.cause is not Cause.PROGRAM_MISMATCH else _ROWS)

    @property
    def headline(self) -> str:
        return f"{self.cause}{f' on {name_hosts(self.hosts)}' if self.hosts else ''}: {self.summary}"

    def shown(self, rows: int) -> str:
        """With as much of the evidence as these rows have room for, and a few lines of it in any case."""
        lines = [self.headline]
        if self.alternatives:
            lines.append(f"  Could also be: {', '.join(self.alternatives)}")
        lines.append(f"  Fix: {self.fix}")
        if self.check and self.severity is Severity.ERROR:
            lines.append(f"  If this check is wrong about your pod, add '{self.check}' to skip_checks.")
        if self.evidence:
            room = max(rows - height("\n".join(lines)), _BRIEF_EVIDENCE_ROWS)
            evidence = textwrap.indent(self.evidence.rstrip(), "    ")
            lines.insert(1, fitted(evidence, room, f"    [{{}} more lines: see {_WHOLE}]"))
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return display.diagnosis_html(self)


class GangError(RuntimeError):
    """A diagnosed failure. `diagnosis` is the first cause; `findings` holds it and all else that was found."""

    def __init__(self, diagnosis: Diagnosis, findings: list[Diagnosis] | None = None) -> None:
        super().__init__(diagnosis, findings)
        self.diagnosis = diagnosis
        self.findings = findings or [diagnosis]

    def __str__(self) -> str:
        others = [f for f in self.findings if f != self.diagnosis and f.severity is Severity.ERROR]
        return _on_one_screen(self.diagnosis, others) if others else self.diagnosis.shown(_ROWS)

    def _repr_html_(self) -> str:
        return display.error_html(self)

    def _render_traceback_(self) -> list[str]:
        return display.error_lines(self)


def _on_one_screen(first: Diagnosis, others: list[Diagnosis]) -> str:
    """Of the others, as many as fit are shown in brief, the next few by a line each, and the rest are counted."""
    listed, rest = others[:_MOST_OTHERS], others[_MOST_OTHERS:]
    lines = [clipped(finding.headline, SCREEN_COLUMNS) for finding in listed]
    if rest:
        ranks = {rank for finding in rest for rank in finding.hosts}
        lines.append(f"And {len(rest)} more{f', on {name_hosts(ranks)}' if ranks else ''}: see {_WHOLE}.")
    room = _ROWS - height(first.shown(_ROWS // 2))
    for index, finding in enumerate(listed):
        longer = [*lines[:index], finding.shown(0), *lines[index + 1 :]]
        if height("\n".join(longer)) > room:
            break
        lines = longer
    below = "\n".join(lines)
    return f"{first.shown(_ROWS - height(below))}\n{below}"


def first_error(findings: list[Diagnosis]) -> Diagnosis | None:
    return next((finding for finding in findings if finding.severity is Severity.ERROR), None)


def findings_json(findings: list[Diagnosis]) -> dict[str, Any]:
    """The two keys that every `--json` report has."""
    first = first_error(findings)
    return {"diagnosis": first and first.to_json(), "findings": [finding.to_json() for finding in findings]}
