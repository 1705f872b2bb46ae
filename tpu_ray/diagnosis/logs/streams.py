"""Splits a window into the log of each process, and tells its messages from the code that they quote."""

import re
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from tpu_ray.diagnosis.logs.phrases import Phrase, squeeze
from tpu_ray.diagnosis.logs.windows import ESCAPED_NEWLINE, Window

_TIME = r"\d{4}-\d\d-\d\dT[\d:.]{8,20}Z "
_HOSTS = r"\[hosts? \d[\d, -]{0,200}\]"
_NAME = rf"(?:{_HOSTS}|\([^\n=]{{0,120}}(?:pid|ip)=\d[^)\n]{{0,60}}\)|\[(?:rank ?\d{{1,6}}|pod/[\w./-]{{1,200}})\]:?)"
_PREFIX = re.compile(rf"(?:{_TIME})?((?:{_NAME} ?){{0,4}})")
_EVERY_PREFIX = re.compile(rf"\n(?:{_TIME}|{_NAME} ?){{1,5}}")
_OUR_PREFIX = re.compile(_HOSTS)
_FURTHEST_PREFIX = 300

_FRAME = re.compile(r'File "[^"]{1,500}", line \d+(?:, in |\s*$)')
_CODE = re.compile(
    r"\s*(?:raise [A-Za-z_][\w.]*\(|assert |(?:print|warnings\.warn|log(?:ger|ging)?\.\w+)\(|>>> |-+> +\d+ |│[ ❱]+\d+ )"
)
_NUMBERED_CODE = re.compile(r" +\d+(?: |$)")
_EXCEPTION = re.compile(r"((?:[A-Za-z_]\w*\.|<locals>\.){0,12}_?[A-Z][a-z0-9]\w*|[\w.]{0,200}Error)(?:\(\w+\))?(?::|$)")
_NAMED_EXCEPTION = re.compile(r"(?:^|(?<=[\s\"]))((?:[A-Za-z_][\w.]{0,200})?(?:Error|Exception))(?:\(\w+\))?(?::|$)")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_SURVIVED = ("Exception ignored ", "--- Logging error", "Error in atexit", "ERROR:jax._src.xla_bridge:Jax plugin")
_NEW_RECORD = re.compile(r"[IWEF]\d{4} |\[?\d{4}-\d\d-\d\d|\[?(?:DEBUG|INFO|WARNING|ERROR)\b|Traceback \(")
_MAX_PAUSE_IN_TRACEBACK = 30

_EXCERPT_CHARACTERS = 300
_EXCERPT_LINES = 4


class Line(NamedTuple):
    """One line of a process's log."""

    number: int
    prefix: str
    text: str
    starts_record: bool
    """False where it may be the rest of a wrapped message."""


@dataclass
class Traceback:
    """An exception, with those that it was chained to. Lines are indices into `ProcessLog.lines`."""

    last_line: int
    exceptions: list[tuple[str, int]] = field(default_factory=list)
    """Each one's type and line."""
    last_frame: int | None = None
    survived: bool = False


class ProcessLog:
    """The lines of one process, or all those that have no prefix."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.lines: list[Line] = []
        self.tracebacks: list[Traceback] = []
        self._open: Traceback | None = None
        self._frame_column: int | None = None
        self._chaining = False

    def add_line(self, number: int, prefix: str, text: str) -> None:
        column = self._frame_column
        frame = _FRAME.search(text) if 'File "' in text else None
        starts_record = bool(_NEW_RECORD.match(text))
        if self._open and len(self.lines) - self._open.last_line > _MAX_PAUSE_IN_TRACEBACK:
            self._open = None
        if frame:
            self._traceback().last_frame = len(self.lines)
        elif (column is not None and text[column : column + 2] == "  ") or _CODE.match(text):
            return
        elif "Traceback (most recent call" in text:
            self._traceback()
        elif self._open and _NUMBERED_CODE.match(text):
            return
        elif _CHAINED[0] in text or _CHAINED[1] in text:
            self._chaining = True
        elif text.startswith(_SURVIVED):
            self._traceback().survived = True
        elif name := self._exception_in(text):
            starts_record = self._open is None
            self._traceback().exceptions.append((name, len(self.lines)))
            self._open = None
        self._frame_column = frame.start() if frame else None
        self.lines.append(Line(number, prefix, text, starts_record))

    def _traceback(self) -> Traceback:
        if self._open is None:
            if not (self._chaining and self.tracebacks):
                self.tracebacks.append(Traceback(len(self.lines)))
            self._open, self._chaining = self.tracebacks[-1], False
        self._open.last_line = len(self.lines)
        return self._open

    def _exception_in(self, text: str) -> str | None:
        found = None
        if self._frame_column is not None:
            # Frames are indented by two, so this holds behind a logger's prefix too.
            found = _EXCEPTION.match(text, max(self._frame_column - 2, 0))
        if found is None and ("Error" in text or "Exception" in text):
            if self._open:
                found = _NAMED_EXCEPTION.search(text, 0, _FURTHEST_PREFIX)
            elif (found := _NAMED_EXCEPTION.match(text.lstrip())) and found[1] == "Error":
                return None
        return found[1] if found else None

    @cached_property
    def _squeezed(self) -> tuple[bytes, list[int]]:
        # A phrase can't cross a newline, so two records never add up to one error.
        lines = [b"\n" * line.starts_record + squeeze(line.text) for line in self.lines]
        return b"".join(lines), [0, *accumulate(map(len, lines))]

    def find(self, phrase: Phrase) -> Iterator[tuple[int, int, int]]:
        """For each match: its first line, its last line, and how far into the first it starts."""
        text, starts = self._squeezed
        for match in phrase.pattern.finditer(text):
            first = bisect_right(starts, match.start()) - 1
            last = bisect_right(starts, match.end() - 1) - 1
            offset = match.start() - starts[first] - self.lines[first].starts_record
            if phrase.starts_line and offset:
                continue
            if phrase.ends_line and match.end() != starts[last + 1]:
                continue
            yield first, last, offset

    def quote(self, first: int, last: int, squeezed_offset: int = 0) -> str:
        lines = self.lines[first : last + 1]
        if len(lines) > _EXCERPT_LINES:
            lines = lines[: _EXCERPT_LINES - 1] + lines[-1:]
        offsets = [squeezed_offset] + [0] * len(lines)
        return "\n".join(line.prefix + _excerpt(line.text, at) for line, at in zip(lines, offsets, strict=False))


def _excerpt(text: str, squeezed_offset: int) -> str:
    """Cut between words, since half a secret would escape redaction."""
    at = bisect_right(range(len(text)), squeezed_offset, key=lambda end: len(squeeze(text[: end + 1])))
    start, end = max(at - _EXCERPT_CHARACTERS, 0), at + _EXCERPT_CHARACTERS
    head, tail = text[start:at], text[at:end]
    if start:
        head = "... " + head.partition(" ")[2]
    if end < len(text):
        tail = tail.rpartition(" ")[0] + " ..."
    return (head + tail).strip()


def without_prefixes(text: str) -> str:
    return _EVERY_PREFIX.sub("\n", text)


def split_by_process(window: Window) -> tuple[list[ProcessLog], range]:
    """Who spoke, and the numbers of the lines that belong to this window."""
    logs: dict[str, ProcessLog] = {}
    number = 0
    bounds = []
    for part in window:
        bounds.append(number)
        for raw in filter(None, part.split("\n")):
            name = prefix = ""
            # The lines within a JSON string may have prefixes of their own.
            for text in raw.split(ESCAPED_NEWLINE):
                own, end = _process_of(text)
                name, prefix = own or name, text[:end] or prefix
                stream = logs.get(name) or logs.setdefault(name, ProcessLog(name))
                stream.add_line(number, prefix, text[end:])
                number += 1
    return list(logs.values()), range(bounds[1], bounds[2])


def _process_of(line: str) -> tuple[str, int]:
    # A logger may have put its own prefix ahead of ours.
    ours = _OUR_PREFIX.search(line, 0, _FURTHEST_PREFIX) if "[host" in line else None
    prefix = _PREFIX.match(line, ours.start() if ours else 0)
    return (prefix[1].rstrip(), prefix.end()) if prefix else ("", 0)
