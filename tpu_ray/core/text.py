"""Wording shared by every report, and the encoding of users' files."""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby

_ESCAPE_SEQUENCE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[@-Z\\-_])")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MAX_RANGES = 8
_UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")

SCREEN_ROWS, SCREEN_COLUMNS = 40, 120
_MAX_LINE = 3 * SCREEN_COLUMNS


def plain(text: str) -> str:
    """The text without anything that a terminal would obey."""
    return _CONTROL_CHARACTER.sub("", _ESCAPE_SEQUENCE.sub("", text))


def ranges(numbers: Iterable[int], most: int = _MAX_RANGES) -> str:
    """'0-2, 5', cut short so that a thousand hosts still fit on a line."""
    runs = [
        [number for _, number in run]
        for _, run in groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])
    ]
    shown = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:most])
    hidden = sum(len(run) for run in runs[most:])
    return f"{shown} and {hidden} more" if hidden else shown


def name_hosts(ranks: Iterable[int]) -> str:
    """'host 2' or 'hosts 0-1, 3'."""
    unique = set(ranks)
    return f"{'host' if len(unique) == 1 else 'hosts'} {ranges(unique)}"


def size(num_bytes: float | None) -> str:
    """'30.75 GiB'. A reading that can't be had is 'unknown', never 0."""
    if num_bytes is None:
        return "unknown"
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if num_bytes >= 2**power:
            return f"{num_bytes / 2**power:.2f} {unit}"
    return f"{num_bytes:.0f} B"


def height(text: str) -> int:
    """The rows that it takes on a screen, where long lines wrap."""
    return sum(max(1, -(-len(line) // SCREEN_COLUMNS)) for line in text.split("\n"))


def clipped(line: str, longest: int) -> str:
    return line if len(line) <= longest else f"{line[: longest - 3]}..."


def fitted(text: str, rows: int, note: str) -> str:
    """Its first and last lines, in this many rows. `note` stands for the rest, with {} for their number."""
    if height(text) <= rows:
        return text
    lines = [clipped(line, _MAX_LINE) for line in text.split("\n")]
    head, tail, left = 0, 0, rows - 1
    while head + tail < len(lines):
        at_end = tail < head
        left -= height(lines[-tail - 1 if at_end else head])
        if left < 0:
            return "\n".join([*lines[:head], note.format(len(lines) - head - tail), *lines[len(lines) - tail :]])
        head, tail = head + (not at_end), tail + at_end
    return "\n".join(lines)


def columns(rows: Sequence[Sequence[str]]) -> str:
    """A plain table, which reads the same in a terminal, a log and an artifact."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def unicode_encoding(start: bytes) -> str:
    """The codec for a file that starts with these bytes: UTF-8, unless it is UTF-16 or UTF-32. It drops any mark."""
    import chardet  # Not at the top, since every process imports this module.

    found = chardet.detect(start, include_encodings=_UNICODE, no_match_encoding="utf-8", compat_names=False)
    return found["encoding"] or "utf-8"


def host_and_port(address: tuple[str, int]) -> str:
    host, port = address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
