"""Text of any size in, overlapping windows of plain text out."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tpu_ray.core.text import plain

CHUNK_BYTES = 1 << 19
CONTEXT_CHARACTERS = 1 << 14
ESCAPED_NEWLINE = "\u2028"
"""Stands for a written-out `\\n`. Unlike a real one, it doesn't end the reach of the line's host prefix."""

_ESCAPES = {
    "\\u001b": "\x1b",
    "\\x1b": "\x1b",
    "#033": "\x1b",
    "\\u0027": "'",
    '\\"': '"',
    "\\t": " ",
    "\\r\\n": ESCAPED_NEWLINE,
    "\\n": ESCAPED_NEWLINE,
}


class Window(NamedTuple):
    """Only what starts in `body` belongs to this window. The rest is context, so that no cut splits a message."""

    before: str
    body: str
    after: str


def windows(pieces: Iterable[str]) -> Iterator[Window]:
    before, body = "", ""
    for block in map(_clean, blocks(pieces)):
        if len(body) >= CONTEXT_CHARACTERS:
            yield Window(before, body, block[:CONTEXT_CHARACTERS])
            before, body = body[-CONTEXT_CHARACTERS:], ""
        body += block
    yield Window(before, body, "")


def blocks(pieces: Iterable[str]) -> Iterator[str]:
    """At least one. Each ends with a line, unless that is very long."""
    pending = ""
    for piece in pieces:
        pending += piece
        if len(pending) >= CHUNK_BYTES:
            end = _safe_cut(pending)
            yield pending[:end]
            pending = pending[end:]
    yield pending


def _safe_cut(text: str) -> int:
    """After a line if one ends nearby, else after a word, so that escape sequences stay whole."""
    for separator in ("\n", "\r", "\\n", " "):
        if (found := text.rfind(separator, -CONTEXT_CHARACTERS)) >= 0:
            return found + len(separator)
    return len(text)


def _clean(text: str) -> str:
    # A log that was truncated while it was being written has a run of NULs.
    text = text.replace("\0", "").replace("\r\n", "\n").replace("\r", "\n")
    if "\\" in text or "#033" in text:
        for escape, meaning in _ESCAPES.items():
            text = text.replace(escape, meaning)
    return plain(text)
