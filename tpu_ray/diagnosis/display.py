"""Diagnoses as a notebook shows them: one screen, whatever the size of the slice."""

import traceback
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING

from tpu_ray.markup import Cell, Verbatim, table
from tpu_ray.text import ranges

if TYPE_CHECKING:
    from tpu_ray.diagnosis.finding import Diagnosis, GangError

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
    lines += [f"Also {found.headline}" for found in others[:_MOST_OTHER_FINDINGS]]
    if len(others) > _MOST_OTHER_FINDINGS:
        lines.append(f"And {len(others) - _MOST_OTHER_FINDINGS} more, in the error's `findings`.")
    return lines


def _place(frame: traceback.FrameSummary) -> str:
    in_cell = "ipykernel" in frame.filename or frame.filename.startswith("<ipython-input")
    where = "a cell" if in_cell else frame.filename
    return where if frame.name == "<module>" else f"{frame.name} of {where}"
