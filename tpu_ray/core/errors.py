"""The two kinds of error, bad input and a diagnosed failure, and how a terminal or a notebook shows them."""

import textwrap
import traceback
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import takewhile
from pathlib import Path
from typing import Any

from tpu_ray.core.markup import Cell, Verbatim, table
from tpu_ray.core.redaction import redact
from tpu_ray.core.text import SCREEN_COLUMNS, SCREEN_ROWS, clipped, fitted, height, name_hosts, plain, ranges
from tpu_ray.core.tracebacks import condensed

# Leaves room for what a command prints after a diagnosis.
_ROWS = SCREEN_ROWS - 4
_BRIEF_EVIDENCE_ROWS = 5
_MAX_OTHERS = 6
_WHOLE = "--json, summary.json or the error's `findings`"

_MAX_OTHER_FINDINGS = 5
_PACKAGE = Path(__file__).parents[1]


class InputError(ValueError):
    """Bad usage or input. Commands print the message alone and exit 2."""


def newer_format(what: object, version: object, newest: int) -> InputError:
    """For stored data that a later tpu_ray wrote."""
    return InputError(f"{what} has format version {version}, and this tpu_ray reads up to {newest}. Upgrade tpu_ray.")


class Cause(StrEnum):
    """The kinds of failure. The names are public."""

    HOST_MISSING = "host_missing"
    SLICE_BUSY = "slice_busy"
    NO_CAPACITY = "no_capacity"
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
    DATA_MISMATCH = "data_mismatch"
    HARDWARE_FAULT = "hardware_fault"
    PEER_FAILED = "peer_failed"
    UNKNOWN = "unknown"


class Severity(StrEnum):
    """Whether a finding stops the run."""

    ERROR = "error"
    WARNING = "warning"


@dataclass(frozen=True)
class Diagnosis:
    """One finding: its cause, the hosts at fault, the evidence and the fix."""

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
    bad_input: bool = False
    """A host has refused the user's input. The driver raises the summary as an `InputError`."""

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
            evidence = self.evidence.rstrip()
            evidence = textwrap.indent(evidence if height(evidence) <= room else condensed(evidence), "    ")
            lines.insert(1, fitted(evidence, room, f"    [{{}} more lines: see {_WHOLE}]"))
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        return diagnosis_html(self)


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
        return error_html(self)

    def _render_traceback_(self) -> list[str]:
        return error_lines(self)


def _on_one_screen(first: Diagnosis, others: list[Diagnosis]) -> str:
    """Of the others, as many as fit are shown in brief, the next few by a line each, and the rest are counted."""
    listed, rest = others[:_MAX_OTHERS], others[_MAX_OTHERS:]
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


def diagnosis_html(found: Diagnosis) -> str:
    rows: list[tuple[str, Cell]] = [
        ("Hosts", ranges(found.hosts)),
        ("What happened", found.summary),
        ("Evidence", Verbatim(found.evidence.rstrip()) if found.evidence else ""),
        ("Could also be", ", ".join(found.alternatives)),
        ("Fix", found.fix),
        ("Name in skip_checks", found.check or ""),
    ]
    return table(f"{found.severity.capitalize()}: {found.cause}", [row for row in rows if row[1]])


def error_html(error: GangError) -> str:
    others = [found for found in error.findings if found != error.diagnosis]
    if not others:
        return diagnosis_html(error.diagnosis)
    rows = [[f.severity, f.cause, ranges(f.hosts), f.summary] for f in others[:_MAX_OTHER_FINDINGS]]
    notes = [f"And {len(others) - len(rows)} more, in `findings`."] if len(others) > len(rows) else []
    titles = ["severity", "cause", "hosts", "what happened"]
    return diagnosis_html(error.diagnosis) + table("Also found", rows, titles, notes)


def error_lines(error: GangError) -> list[str]:
    """The user's own frames, then the diagnosis. Ours only show the driver waiting."""
    below_the_shell = traceback.extract_tb(error.__traceback__)[1:]
    frames = takewhile(lambda frame: not Path(frame.filename).is_relative_to(_PACKAGE), below_the_shell)
    lines = [f"In {_place(frame)}, line {frame.lineno}: {frame.line}" for frame in frames]
    others = [found for found in error.findings if found != error.diagnosis and found.severity == "error"]
    lines.append(f"GangError: {error.diagnosis}")
    lines += [f"Also {found.headline}" for found in others[:_MAX_OTHER_FINDINGS]]
    if len(others) > _MAX_OTHER_FINDINGS:
        lines.append(f"And {len(others) - _MAX_OTHER_FINDINGS} more, in the error's `findings`.")
    return lines


def _place(frame: traceback.FrameSummary) -> str:
    in_cell = "ipykernel" in frame.filename or frame.filename.startswith("<ipython-input")
    where = "a cell" if in_cell else frame.filename
    return where if frame.name == "<module>" else f"{frame.name} of {where}"
