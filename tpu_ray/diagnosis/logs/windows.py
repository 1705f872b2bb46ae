"""Bytes of any size and encoding in, overlapping windows of plain text out."""

import codecs
import gzip
import zlib
from collections.abc import Iterable, Iterator
from typing import BinaryIO, NamedTuple

from tpu_ray.core.text import plain, unicode_encoding

CHUNK_BYTES = 1 << 19
CONTEXT_CHARACTERS = 1 << 14
ESCAPED_NEWLINE = "\u2028"
"""Stands for a written-out `\\n`. Unlike a real one, it doesn't end the reach of the line's host prefix."""

_GZIP_MAGIC = b"\x1f\x8b"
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


class Log:
    """A stream that may be gzipped, in UTF-16, or not valid text at all. It is read once, and never sought."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        self.damage: str | None = None
        """Why reading ended early, if it did."""

    def windows(self) -> Iterator[Window]:
        return windows(_decode(self._chunks()))

    def _chunks(self) -> Iterator[bytes]:
        source = _Peeked(self._stream, len(_GZIP_MAGIC))
        if source.head != _GZIP_MAGIC:
            yield from iter(lambda: source.read(CHUNK_BYTES), b"")
            return
        try:
            with gzip.GzipFile(fileobj=source, mode="rb") as unpacked:  # type: ignore[call-overload]
                # read1, since read would drop what it had unpacked before the damage.
                yield from iter(lambda: unpacked.read1(CHUNK_BYTES), b"")
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            self.damage = str(error)


class _Peeked:
    """A stream whose first bytes have been looked at, although it can't seek."""

    def __init__(self, stream: BinaryIO, size: int) -> None:
        self._stream = stream
        self.head = b""
        while len(self.head) < size and (more := stream.read(size - len(self.head))):
            self.head += more

    def read(self, size: int) -> bytes:
        taken, self.head = self.head[:size], self.head[size:]
        return taken + self._stream.read(size - len(taken))


def _decode(chunks: Iterator[bytes]) -> Iterator[str]:
    first = next(chunks, b"")
    decoder = codecs.getincrementaldecoder(unicode_encoding(first))(errors="replace")
    yield decoder.decode(first)
    yield from map(decoder.decode, chunks)
    yield decoder.decode(b"", final=True)


def windows(pieces: Iterable[str]) -> Iterator[Window]:
    before, body = "", ""
    for block in map(_clean, _blocks(pieces)):
        if len(body) >= CONTEXT_CHARACTERS:
            yield Window(before, body, block[:CONTEXT_CHARACTERS])
            before, body = body[-CONTEXT_CHARACTERS:], ""
        body += block
    yield Window(before, body, "")


def _blocks(pieces: Iterable[str]) -> Iterator[str]:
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
