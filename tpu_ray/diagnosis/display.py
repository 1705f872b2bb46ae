"""Diagnoses and memory readings as a notebook shows them: one screen, whatever the size of the slice."""

import traceback
from collections import defaultdict
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from tpu_ray.markup import Bar, Cell, Verbatim, table
from tpu_ray.text import name_hosts, ranges, size

if TYPE_CHECKING:
    from tpu_ray.diagnosis.finding import Diagnosis, GangError
    from tpu_ray.diagnosis.memory import DeviceMemory

_MOST_ROWS = 16
_MOST_OTHER_FINDINGS = 5
_PACKAGE = Path(__file__).parents[1]


def diagnosis_html(found: "Diagnosis") -> str:
    rows: list[tuple[str, Cell]] = [
        ("Hosts", ranges(found.hosts)),
        ("What happened", found.summary),
        ("Evidence", Verbatim(found.evidence.rstrip()) if found.evidence else ""),
        ("Could also be", ", ".join(found.alternatives)),
        ("Fix", found.fix),
        ("Name in skip_checks", found.check or ""),
    ]
    return table(f"{found.severity.capitalize()}: {found.cause}", [row for row in rows if row[1]])


def error_html(error: "GangError") -> str:
    others = [found for found in error.findings if found != error.diagnosis]
    if not others:
        return diagnosis_html(error.diagnosis)
    rows = [[f.severity, f.cause, ranges(f.hosts), f.summary] for f in others[:_MOST_OTHER_FINDINGS]]
    notes = [f"And {len(others) - len(rows)} more, in `findings`."] if len(others) > len(rows) else []
    titles = ["severity", "cause", "hosts", "what happened"]
    return diagnosis_html(error.diagnosis) + table("Also found", rows, titles, notes)


def error_lines(error: "GangError") -> list[str]:
    """The user's own frames, then the diagnosis. Ours only show the driver waiting."""
    below_the_shell = traceback.extract_tb(error.__traceback__)[1:]
    frames = takewhile(lambda frame: not Path(frame.filename).is_relative_to(_PACKAGE), below_the_shell)
    lines = [f"In {_place(frame)}, line {frame.lineno}: {frame.line}" for frame in frames]
    others = [found for found in error.findings if found != error.diagnosis and found.severity == "error"]
    lines.append(f"GangError: {error.diagnosis}")
    for found in others[:_MOST_OTHER_FINDINGS]:
        lines.append(f"Also {found.cause}{f' on {name_hosts(found.hosts)}' if found.hosts else ''}: {found.summary}")
    if len(others) > _MOST_OTHER_FINDINGS:
        lines.append(f"And {len(others) - _MOST_OTHER_FINDINGS} more, in the error's `findings`.")
    return lines


def _place(frame: traceback.FrameSummary) -> str:
    in_cell = "ipykernel" in frame.filename or frame.filename.startswith("<ipython-input")
    where = "a cell" if in_cell else frame.filename
    return where if frame.name == "<module>" else f"{frame.name} of {where}"


def memory_html(readings: Sequence["DeviceMemory"]) -> str:
    """A row for each device, or on a larger slice for each host, or for the fullest hosts."""
    hosts = defaultdict(list)
    for reading in readings:
        hosts[reading.rank].append(reading)
    notes = []
    if len(readings) <= _MOST_ROWS:
        rows = [_memory_row(str(reading.rank), reading.device, [reading]) for reading in readings]
    else:
        fullest = sorted(hosts, key=lambda rank: -sum(reading.bytes_used or 0 for reading in hosts[rank]))
        shown = sorted(fullest[:_MOST_ROWS])
        rows = [_memory_row(str(rank), f"{len(hosts[rank])} devices", hosts[rank]) for rank in shown]
        if len(shown) < len(hosts):
            notes.append(f"The {len(shown)} fullest of {len(hosts)} hosts are shown.")
    rows.append(_memory_row("all", f"{len(readings)} devices", readings))
    if any(reading.emulated for reading in readings):
        notes.append("Emulated: the bytes of live arrays on the CPU, against this TPU generation's usable HBM.")
    return table("Device memory", rows, ["host", "device", "used", "peak", "limit", "full"], notes)


def _memory_row(host: str, device: str, readings: Sequence["DeviceMemory"]) -> list[Cell]:
    used, peak, limit = (
        None if None in (values := [getattr(reading, name) for reading in readings]) else sum(values)
        for name in ("bytes_used", "peak_bytes", "bytes_limit")
    )
    return [host, device, size(used), size(peak), size(limit), Bar(used / limit) if used is not None and limit else ""]
