"""Reads sources of any format as one stream of records: texts, prompts with completions, chats or token ids."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

import numpy as np

from pipelines.data.chat import checked_messages
from pipelines.data.decoding import OnRead, read_text
from pipelines.data.formats import TITLES, Reading, format_of
from pipelines.data.json_files import json_records
from pipelines.data.tables import arrow_rows, delimited_rows
from pipelines.data.token_ids import read_ids
from tpu_ray.core import InputError
from tpu_ray.core.files import shown

PIECE_CHARACTERS = 2**16

_SURROGATE = re.compile("[\ud800-\udfff]")
_JSON_TYPES = {dict: "an object", list: "a list", str: "a string", bool: "true or false", type(None): "null"}
_MAX_FIELDS_LISTED = 20


@dataclass(frozen=True)
class Text:
    """A document, or a piece of a long one."""

    text: str
    is_first: bool
    is_last: bool


@dataclass(frozen=True)
class Pair:
    """A prompt, and the completion that is to be learnt."""

    prompt: str
    completion: str
    place: str


@dataclass(frozen=True)
class Chat:
    """A conversation, whose assistant's turns are to be learnt."""

    messages: list[dict[str, Any]]
    tools: Any
    place: str


Record = Text | Pair | Chat | np.ndarray

FORMS: dict[type, str] = {Text: "text", Pair: "prompts and completions", Chat: "chats", np.ndarray: "token ids"}


class Reader:
    """The first record decides which fields are read, and every other must have them too."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._form: type | None = None
        self._formats: dict[str, None] = {}
        self._fields: tuple[str, ...] = ()
        self._passed_over: list[str] = []
        self.blank = 0
        """Records with nothing in them."""

    def describe(self) -> str:
        fields = f", field{'s' * (len(self._fields) > 1)} {' and '.join(self._fields)}" * bool(self._fields)
        others = f", and not {' or '.join(self._passed_over)}" * bool(self._passed_over)
        return " and ".join(self._formats) + fields + others

    def read(self, location: str, on_read: OnRead) -> Iterator[Record]:
        for record in self._records(location, on_read):
            self._form = self._form or type(record)
            if type(record) is not self._form:
                raise InputError(
                    f"{shown(location)} holds {FORMS[type(record)]}, but what came before it holds "
                    f"{FORMS[self._form]}. Use a pattern such as *.jsonl to leave other files out."
                )
            yield record

    def _records(self, location: str, on_read: OnRead) -> Iterator[Record]:
        name, reading = shown(location), self._reading
        self._formats[TITLES[format := format_of(location, reading)]] = None
        if format in ("npy", "tokens"):
            yield from read_ids(location, reading.token_dtype if format == "tokens" else None, on_read)
            return
        if format == "text":
            pieces = cut_at_line_ends(read_text(location, reading.encoding, on_read))
            first, second = next(pieces, ""), next(pieces, "")
            if first.strip() or second:
                yield from _document(_with_final_newline(chain(filter(None, (first, second)), pieces)))
            return
        for place, fields in self._rows(location, format, on_read):
            try:
                yield from self._of_fields(fields, f"{name}, {place}", in_cells=format != "json")
            except InputError as error:
                raise InputError(f"{name}, {place}: {error}") from None

    def _rows(self, location: str, format: str, on_read: OnRead) -> Iterator[tuple[str, Any]]:
        if format == "json":
            return json_records(read_text(location, self._reading.encoding, on_read), shown(location))
        if format in ("csv", "tsv"):
            return delimited_rows(location, "," if format == "csv" else "\t", self._reading, self._choose, on_read)
        return arrow_rows(location, format == "parquet", self._choose, on_read)

    def _choose(self, names: list[str]) -> tuple[str, ...]:
        if not self._fields:
            self._fields = self._reading.choose_fields(names)
            self._passed_over = [own for own in ("messages", "completion") if own in {*names} - {*self._fields}]
        if missing := [field for field in self._fields or [self._reading.text_field] if field not in names]:
            present = [repr(shown(field)[:40]) for field in names]
            listed = ", ".join(present[:_MAX_FIELDS_LISTED]) + (", ..." if len(present) > _MAX_FIELDS_LISTED else "")
            fix = "Set data.text_field, or call them `prompt` and `completion`, or `messages`."
            raise InputError(
                f"no field {missing[0]!r}. Fields present: {listed or 'none'}. "
                + ("All records need the fields of the first." if self._fields else fix)
            )
        return self._fields

    def _of_fields(self, fields: Any, place: str, *, in_cells: bool) -> Iterable[Record]:
        if not isinstance(fields, dict):
            raise InputError(f"expected a JSON object, found {_kind(fields)}.")
        chosen = self._choose(list(fields))
        value, parsed = fields[chosen[-1]], _parsed if in_cells else lambda value: value
        if len(chosen) == 1 and self._form is not Text and _are_messages(messages := parsed(value), chosen[0]):
            if (system := fields.get("system")) and messages and not _has_role(messages[0], "system"):
                messages = [{"role": "system", "content": _string(system, "system")}, *messages]
            chat = Chat(checked_messages(messages), parsed(fields.get("tools")) or None, place)
            _string(json.dumps(chat.messages, ensure_ascii=False, default=str), chosen[0])
            return self._unless_blank(messages, [chat])
        if len(chosen) == 2:
            pair = Pair(_string(fields["prompt"], "prompt"), _string(value, "completion"), place)
            return self._unless_blank(value.strip(), [pair])
        if chosen == ("messages",) and self._reading.text_field != "messages" and value != "":
            raise InputError(f"field 'messages' must be a list of objects with role and content, not {_kind(value)}.")
        return self._unless_blank(_string(value, chosen[0]).strip(), _document([value]))

    def _unless_blank(self, content: object, records: Iterable[Record]) -> Iterable[Record]:
        self.blank += not content
        return records if content else ()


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


def _document(chunks: Iterable[str]) -> Iterator[Text]:
    for index, (piece, following) in enumerate(pairwise(chain(cut_at_line_ends(chunks), [""]))):
        yield Text(piece, index == 0, not following)


def _with_final_newline(pieces: Iterable[str]) -> Iterator[str]:
    """Editors differ on whether they add one."""
    piece = ""
    for piece in pieces:
        yield piece
    if not piece.endswith("\n"):
        yield "\n"


def _parsed(cell: Any) -> Any:
    """A table keeps a list as JSON in a cell."""
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(cell)
    return cell


def _are_messages(value: Any, field: str) -> bool:
    return isinstance(value, list) and (field == "messages" or (bool(value) and _has_role(value[0])))


def _has_role(message: Any, *roles: str) -> bool:
    return isinstance(message, dict) and "role" in message and (not roles or message["role"] in roles)


def _string(value: Any, field: str) -> str:
    if not isinstance(value, str):
        raise InputError(f"field {field!r} must be a string, not {_kind(value)}.")
    if not value.isascii() and (half := _SURROGATE.search(value)):
        raise InputError(f"field {field!r} holds {half[0]!a}, which is only half of a Unicode character.")
    return value


def _kind(value: object) -> str:
    return _JSON_TYPES.get(type(value), "a number" if isinstance(value, int | float) else type(value).__name__)
