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

# As kubectl and a container's runtime write it.
_TIME = r"\d{4}-\d\d-\d\dT[\d:.]{8,20}(?:Z|[+-]\d\d:\d\d) (?:std(?:out|err) [FP] )?"
_HOSTS = r"\[hosts? \d[\d, -]{0,200}\]"
_RAY = r"\([^\n=]{0,120}(?:rank=\d+, )?(?:pid|ip)=\d[^)\n]{0,60}\)"
_BRACKETED = r"\[(?:(?:rank ?|default)\d{1,6}|(?:pod|vm)/[\w./-]{1,200})\]:?"
_XLA_DIST = r"\d{4}-\d\d-\d\d [\d:]{8} (?P<vm>[\d.]{7,15} \[\d{1,4}\])"
_PART = re.compile(rf"{_TIME}|(?P<name>{_HOSTS}|{_RAY}|{_BRACKETED}) ?|{_XLA_DIST} ?")
_EVERY_PREFIX = re.compile(rf"\n(?:{_PART.pattern}){{1,6}}")
_OUR_PREFIX = re.compile(_HOSTS)
_FURTHEST_PREFIX = 300

_FRAME = re.compile(r'File "([^"]{1,500})", line \d+(?:, in |\s*$)')
_NOTEBOOK_FRAME = re.compile(r"(?:File )?(Cell In ?\[\d+\]|<ipython-input\S+|[/~]\S+\.py)(?::\d+, in|, line| in) \S")
_CODE = re.compile(
    r"\s*(?:raise [A-Za-z_][\w.]*\(|assert |(?:print|warnings\.warn|log(?:ger|ging)?\.\w+)\(|>>> |-+> +\d+ |│[ ❱]+\d+ )"
)
_NUMBERED_CODE = re.compile(r" +\d+(?: |$)")
_EXCEPTION = re.compile(r"((?:[A-Za-z_]\w*\.|<locals>\.){0,12}_?[A-Z][a-z0-9]\w*|[\w.]{0,200}Error)(?:\(\w+\))?(?::|$)")
_NAMED_EXCEPTION = re.compile(r"(?:^|(?<=[\s\"]))((?:[A-Za-z_][\w.]{0,200})?(?:Error|Exception))(?:\(\w+\))?(?::|$)")
# Behind such a prefix an exception counts without its traceback. In a warning it has been survived.
_ERROR_RECORD = re.compile(r"E {3}|[EF]\d{4} |.{0,40}?\b(?:ERROR|CRITICAL|FATAL)\b|Exception in device=")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_SURVIVED = ("Exception ignored ", "--- Logging error", "Error in atexit", "ERROR:jax._src.xla_bridge:Jax plugin")
_NEW_RECORD = re.compile(r"[IWEF]\d{4} |\[?\d{4}-\d\d-\d\d|\[?(?:DEBUG|INFO|WARNING|ERROR)\b|Traceback \(")
_MAX_PAUSE_IN_TRACEBACK = 30

_EXCERPT_CHARACTERS = 300
_EXCERPT_LINES = 4
_MESSAGE_LINES = 12


class Line(NamedTuple):
    """One line of a process's log."""

    number: int
    prefix: str
    text: str
    starts_record: bool
    """False where it may be the rest of a wrapped message."""


class Frame(NamedTuple):
    """One frame of a traceback."""

    file: str
    line: int
    source: str = ""


class Raised(NamedTuple):
    """One exception of a traceback."""

    type: str
    line: int
    frame: Frame | None
    was_handled: bool = False


@dataclass
class Traceback:
    """An exception, with those that it was chained to. Lines are indices into `ProcessLog.lines`."""

    last_line: int
    exceptions: list[Raised] = field(default_factory=list)
    frames: list[Frame] = field(default_factory=list)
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
        if anywhere := frame or _NOTEBOOK_FRAME.match(text):
            self._traceback().frames.append(Frame(anywhere[1], len(self.lines)))
        elif (column is not None and text[column : column + 2] == "  ") or _CODE.match(text):
            if self._open and (frames := self._open.frames) and not frames[-1].source and "❱" not in text:
                frames[-1] = frames[-1]._replace(source=text[column or 0 :].strip())
            return
        elif "Traceback (most recent call" in text:
            self._traceback()
        elif self._open and _NUMBERED_CODE.match(text):
            return
        elif _CHAINED[0] in text or _CHAINED[1] in text:
            self._chaining = True
            if _CHAINED[0] in text and self.tracebacks and (earlier := self.tracebacks[-1].exceptions):
                earlier[-1] = earlier[-1]._replace(was_handled=True)
        elif text.startswith(_SURVIVED):
            self._traceback().survived = True
        elif name := self._exception_in(text):
            starts_record = self._open is None
            raised = self._traceback()
            after = raised.exceptions[-1].line if raised.exceptions else -1
            last = raised.frames[-1] if raised.frames and raised.frames[-1].line > after else None
            raised.exceptions.append(Raised(name, len(self.lines), last))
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
            elif _ERROR_RECORD.match(text):
                found = _NAMED_EXCEPTION.search(text, 0, _FURTHEST_PREFIX)
                return found[1] if found and found[1] != "Error" else None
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

    def message_end(self, line: int) -> int:
        """The line after the message that starts on this one, as far as that can be told."""
        limit = min(line + _MESSAGE_LINES, len(self.lines))
        following = ((at, self.lines[at]) for at in range(line + 1, limit))
        ends = (
            at for at, own in following if own.starts_record or 'File "' in own.text or own.text.startswith(_CHAINED)
        )
        return next(ends, limit)

    def message(self, line: int) -> str:
        return "\n".join(own.text for own in self.lines[line : self.message_end(line)])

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


def split_by_process(window: Window, file: str = "") -> tuple[list[ProcessLog], range]:
    """Who spoke, and the numbers of the lines that belong to this window. `file` is a prefix for all of them."""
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
                source = "" if name.startswith("[host") else file
                stream = logs.get(source + name) or logs.setdefault(source + name, ProcessLog(source + name))
                stream.add_line(number, source + prefix, text[end:])
                number += 1
    return list(logs.values()), range(bounds[1], bounds[2])


def _process_of(line: str) -> tuple[str, int]:
    # A logger may have put its own prefix ahead of ours.
    ours = _OUR_PREFIX.search(line, 0, _FURTHEST_PREFIX) if "[host" in line else None
    names, end = list[str](), ours.start() if ours else 0
    while end < _FURTHEST_PREFIX and (part := _PART.match(line, end)):
        names, end = [*names, part["name"] or part["vm"]], part.end()
    return " ".join(filter(None, names)), end
