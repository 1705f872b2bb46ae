"""A file's text as documents: a text file is one, and so is each line of JSON Lines."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain

from pipelines.data.decoding import read_text
from tpu_ray.core import InputError
from tpu_ray.core.files import shown

# A line has to be parsed whole, so this bounds memory.
MAX_LINE_CHARACTERS = 2**24
PIECE_CHARACTERS = 2**16

_JSON_SUFFIX = re.compile(r"\.(jsonl|json|ndjson|jsonlines|ldjson)(\.gz|\.gzip)?$", re.I)
_TEXT_SUFFIX = re.compile(r"\.(txt|text|md|py)(\.gz|\.gzip)?$", re.I)
# Shards are often named part-00000, and reading one as text would train on its JSON syntax.
_RECORD_START = re.compile(r'\s*\{ *"[^"\n]*" *:')
_SURROGATE = re.compile("[\ud800-\udfff]")
_JSON_TYPES = {dict: "an object", list: "a list", str: "a string", bool: "true or false", type(None): "null"}
_MAX_FIELDS_LISTED = 20


def read_documents(location: str, text_field: str, on_read: Callable[[int], None]) -> Iterator[Iterable[str]]:
    """Each document that isn't blank, in pieces of bounded size. Use up one document before asking for the next."""
    pieces = cut_at_line_ends(read_text(location, on_read))
    first, second = next(pieces, ""), next(pieces, "")
    pieces = chain(filter(None, (first, second)), pieces)
    if _JSON_SUFFIX.search(location) or (not _TEXT_SUFFIX.search(location) and _RECORD_START.match(first)):
        for text in _texts(pieces, shown(location), text_field):
            if text.strip():
                yield cut_at_line_ends([text])
    elif first.strip() or second:
        yield cut_at_line_ends(_with_final_newline(pieces))


def cut_at_line_ends(chunks: Iterable[str]) -> Iterator[str]:
    """Cuts an overlong line before a space, or failing that anywhere.

    Where the cuts fall depends on the text alone, not on how it arrived: a tokenizer's output depends on them.
    """
    text = ""
    for chunk in chunks:
        text += chunk
        start = 0
        while len(text) - start > PIECE_CHARACTERS:
            limit = start + PIECE_CHARACTERS
            end = text.rfind("\n", start, limit) + 1 or max(0, text.rfind(" ", start + 1, limit)) or limit
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text


def _with_final_newline(pieces: Iterable[str]) -> Iterator[str]:
    """Editors differ on whether they add one."""
    piece = ""
    for piece in pieces:
        yield piece
    if not piece.endswith("\n"):
        yield "\n"


def _lines(pieces: Iterable[str], name: str) -> Iterator[tuple[int, str]]:
    # Not str.splitlines, which also splits at characters that JSON allows inside a string.
    number, unfinished, length = 1, [], 0
    for piece in chain(pieces, ["\n"]):
        first, *others = piece.split("\n")
        unfinished.append(first)
        length += len(first)
        if length > MAX_LINE_CHARACTERS:
            raise InputError(
                f"{name}, line {number}: longer than the limit of {MAX_LINE_CHARACTERS:,} characters. "
                "JSON Lines has one object a line. Split the document, or save it as a text file."
            )
        for line in others:
            yield number, "".join(unfinished)
            number, unfinished, length = number + 1, [line], len(line)


def _texts(pieces: Iterable[str], name: str, text_field: str) -> Iterator[str]:
    for number, line in _lines(pieces, name):
        # Files joined with `cat` keep their byte-order marks.
        line = line.lstrip("\ufeff")
        if line.strip():
            try:
                yield _text_of(line, text_field)
            except InputError as error:
                raise InputError(f"{name}, line {number}: {error}") from None


def _text_of(line: str, text_field: str) -> str:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        problem = f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})."
        raise InputError(problem + _layout_hint(line)) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"can't be parsed as JSON ({error}).") from None
    if not isinstance(record, dict):
        raise InputError(f"expected a JSON object, found {_kind(record)}.{_layout_hint(line)}")
    if text_field not in record:
        fields = [repr(shown(field)[:40]) for field in record]
        listed = ", ".join(fields[:_MAX_FIELDS_LISTED]) + (", ..." if len(fields) > _MAX_FIELDS_LISTED else "")
        raise InputError(f"no field {text_field!r}. Fields present: {listed or 'none'}. Set data.text_field.")
    text = record[text_field]
    if not isinstance(text, str):
        raise InputError(f"field {text_field!r} must be a string, not {_kind(text)}.")
    if not text.isascii() and (half := _SURROGATE.search(text)):
        raise InputError(f"field {text_field!r} holds {half[0]!a}, which is only half of a Unicode character.")
    return text


def _kind(value: object) -> str:
    return _JSON_TYPES.get(type(value), "a number")


def _layout_hint(line: str) -> str:
    if line.lstrip().startswith("["):
        return " JSON Lines has one object a line; convert a JSON array with `jq -c '.[]'`."
    if line.strip() == "{":
        return " JSON Lines has one object a line; convert indented JSON with `jq -c .`."
    return ""
