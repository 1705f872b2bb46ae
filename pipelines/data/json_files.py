"""The records of JSON Lines, of a JSON array, or of indented objects, one at a time."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from tpu_ray.core import InputError

# A record has to be parsed whole, so this bounds memory.
MAX_RECORD_CHARACTERS = 2**24

_SPREAD_OVER_LINES = re.compile(r"\s*(\[|\{[ \t]*\n)")
_BLANK = re.compile(r"[\s\ufeff]*")


def json_records(chunks: Iterator[str], name: str) -> Iterator[tuple[str, Any]]:
    """Each with its place in the file."""
    first = next(chunks, "")
    chunks = chain([first], chunks)
    values = _Values(chunks, name).all() if _SPREAD_OVER_LINES.match(first) else _of_lines(chunks, name)
    return ((f"line {line}", value) for line, value in values)


def _too_long(name: str, line: int) -> InputError:
    return InputError(
        f"{name}, line {line}: longer than the limit of {MAX_RECORD_CHARACTERS:,} characters for one record. "
        "Split the document, or save it as a text file."
    )


def _invalid(name: str, line: int, error: Exception) -> InputError:
    if isinstance(error, json.JSONDecodeError):
        problem = f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    else:
        problem = f"can't be parsed as JSON ({error})"
    return InputError(f"{name}, line {line}: {problem}. If the file is plain text, set data.format=text.")


def _lines(chunks: Iterable[str], name: str) -> Iterator[tuple[int, str]]:
    # Not str.splitlines, which also splits at characters that JSON allows inside a string.
    number, unfinished, length = 1, [], 0
    for chunk in chain(chunks, ["\n"]):
        first, *others = chunk.split("\n")
        unfinished.append(first)
        length += len(first)
        if length > MAX_RECORD_CHARACTERS:
            raise _too_long(name, number)
        for line in others:
            yield number, "".join(unfinished)
            number, unfinished, length = number + 1, [line], len(line)


def _of_lines(chunks: Iterable[str], name: str) -> Iterator[tuple[int, Any]]:
    for number, line in _lines(chunks, name):
        # Files joined with `cat` keep their byte-order marks.
        line = line.lstrip("\ufeff")
        if line.strip():
            try:
                yield number, json.loads(line)
            except (ValueError, RecursionError) as error:
                raise _invalid(name, number, error) from None


class _Values:
    """Goes through a text that may be far larger than memory, with the standard parser."""

    def __init__(self, chunks: Iterator[str], name: str) -> None:
        self._chunks, self._name, self._decoder = chunks, name, json.JSONDecoder()
        self._text, self._at, self._line = "", 0, 1

    def all(self) -> Iterator[tuple[int, Any]]:
        while self._peek():
            if not self._take("["):
                yield self._value()
            elif not self._take("]"):
                yield self._value()
                while self._take(","):
                    yield self._value()
                if not self._take("]"):
                    problem = "a comma is missing" if self._peek() else "the file ends inside the array"
                    raise InputError(f"{self._name}, line {self._line}: not valid JSON ({problem}).")

    def _move_to(self, at: int) -> None:
        self._line, self._at = self._line + self._text.count("\n", self._at, at), at

    def _read_more(self) -> bool:
        """At least doubles what is unparsed, so that a long record is not parsed again and again."""
        parts, added = [self._text[self._at :]], 0
        while added <= len(parts[0]) and (chunk := next(self._chunks, None)) is not None:
            parts.append(chunk)
            added += len(chunk)
        self._text, self._at = "".join(parts), 0
        return bool(added)

    def _peek(self) -> str:
        while True:
            self._move_to(_BLANK.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _take(self, mark: str) -> bool:
        found = self._peek() == mark
        self._at += found
        return found

    def _value(self) -> tuple[int, Any]:
        self._peek()
        line = self._line
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                at_fault = line + self._text.count("\n", self._at, error.pos)
                # No JSON token holds a line end, so more text can't mend a fault that has one after it.
                is_final = self._text.find("\n", error.pos) >= 0
                if not is_final and len(self._text) - self._at > MAX_RECORD_CHARACTERS:
                    raise _too_long(self._name, line) from None
                if is_final or not self._read_more():
                    raise _invalid(self._name, at_fault, error) from None
            except (ValueError, RecursionError) as error:
                raise _invalid(self._name, line, error) from None
            else:
                self._move_to(end)
                return line, value
