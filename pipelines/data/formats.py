"""Tells what kind of file a source is, by its name and its start."""

import codecs
import csv
import io
import json
import re
from dataclasses import dataclass
from itertools import islice

from pipelines.data.decoding import read_bytes, read_text, refuse_other_formats
from tpu_ray.core import InputError
from tpu_ray.core.files import shown

TITLES = {
    "text": "text",
    "json": "JSON",
    "csv": "CSV",
    "tsv": "TSV",
    "parquet": "Parquet",
    "arrow": "Arrow",
    "npy": "token ids",
    "tokens": "token ids",
}
LEGACY = "legacy"
"""As the first release read data: every file, as text or as JSON Lines."""
DELIMITERS = ",;\t|"

_TOKEN_DTYPES = ("uint16", "int32", "uint32", "int64")
_SUFFIXES = {
    "json": "jsonl|json|ndjson|jsonlines|ldjson",
    "csv": "csv",
    "tsv": "tsv|tab",
    "parquet": "parquet|parq|pq",
    "arrow": "arrow|feather|ipc",
    "npy": "npy",
    "tokens": "bin|tokens|ids|u16|u32",
    "text": "txt|text|md|py",
}
_SIGNATURES = {b"PAR1\x15": "parquet", b"ARROW1\0": "arrow", b"\xff\xff\xff\xff": "arrow", b"\x93NUMPY": "npy"}
_PACKED = r"(\.gz|\.gzip|\.zst|\.zstd)?$"
_RECORD_START = re.compile(r'\s*\{ *"[^"\n]*" *:')
_ARRAY_START = re.compile(r'\s*\[\s*\{\s*"[^"\n]*" *:')


@dataclass(frozen=True)
class Reading:
    """The `data` keys that say how files are to be read."""

    text_field: str = "text"
    format: str | None = None
    encoding: str | None = None
    token_dtype: str | None = None

    def __post_init__(self) -> None:
        formats = ("text", "json", "csv", "tsv", LEGACY)
        if self.format not in (None, *formats):
            raise InputError(f"data.format must be null or one of {', '.join(formats)}, not {self.format!r}.")
        if self.token_dtype not in (None, *_TOKEN_DTYPES):
            raise InputError(f"data.token_dtype must be one of {', '.join(_TOKEN_DTYPES)}, not {self.token_dtype!r}.")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"data.encoding is {self.encoding!r}, which is unknown. One is windows-1252.") from None

    def choose_fields(self, names: list[str]) -> tuple[str, ...]:
        """Those to train on, if any are among these."""
        others = [("messages",), ("prompt", "completion")] if self.text_field == "text" else []
        return next((fields for fields in [(self.text_field,), *others] if set(fields) <= set(names)), ())

    def column_names(self, header: list[str]) -> list[str]:
        """In a spreadsheet, people write `Text` or ` text`."""
        known = {name.lower(): name for name in ("messages", "prompt", "completion", self.text_field)}
        exact = set(header)
        found = [known.get(cell.strip("\ufeff \xa0").lower(), cell) for cell in header]
        return [cell if name in exact else name for cell, name in zip(header, found, strict=True)]


def format_by_name(location: str, *, added: str = r"(\.txt)?") -> str | None:
    """Notepad and browsers add .txt to a name."""
    patterns = ((name, rf"\.({suffixes}){added}{_PACKED}") for name, suffixes in _SUFFIXES.items())
    return next((name for name, pattern in patterns if re.search(pattern, location, re.I)), None)


def format_of(location: str, reading: Reading) -> str:
    if reading.format == LEGACY:
        named = format_by_name(location, added="")
        is_json = named == "json" or (named != "text" and _RECORD_START.match(_start(location, reading)))
        return "json" if is_json else "text"
    named = reading.format or format_by_name(location)
    if reading.format or named in ("json", "csv", "tsv") or re.search(rf"\.(md|py){_PACKED}", location, re.I):
        return str(named)
    head = next(read_bytes(location), b"")
    if signed := next((name for signature, name in _SIGNATURES.items() if head.startswith(signature)), None):
        return signed
    refuse_other_formats(shown(location), head)
    if named in ("parquet", "arrow", "npy"):
        raise InputError(f"{shown(location)} is not the kind of file that its name says. Copy or download it again.")
    if reading.token_dtype and named != "text":
        return "tokens"
    if named == "tokens" and not _is_utf_8(head):
        raise InputError(
            f"{shown(location)} is binary, not text. If it holds token ids, set data.token_dtype to uint16 or int32."
        )
    return _by_content(_start(location, reading), reading, is_named_text=named == "text")


def _by_content(start: str, reading: Reading, *, is_named_text: bool) -> str:
    """Shards are often named part-00000, and Excel calls a table .txt. As text, their syntax would be trained on."""
    if _ARRAY_START.match(start) or (_RECORD_START.match(start) and not (is_named_text and _is_prose(start))):
        return "json"
    for delimiter in DELIMITERS:
        rows = list(islice(filter(None, csv.reader(io.StringIO(start), delimiter=delimiter)), 3))
        is_table = len(rows) > 1 and len(rows[0]) > 1 and len(set(map(len, rows))) == 1
        if is_table and reading.choose_fields(reading.column_names(rows[0])):
            return "tsv" if delimiter == "\t" else "csv"
    return "text"


def _is_prose(start: str) -> bool:
    """A first line that is whole, and is no JSON."""
    line, ended, _ = start.lstrip().partition("\n")
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return bool(ended)
    return False


def _start(location: str, reading: Reading) -> str:
    return next(read_text(location, reading.encoding), "")


def _is_utf_8(head: bytes) -> bool:
    return b"\0" not in head and "\ufffd" not in codecs.getincrementaldecoder("utf-8")("replace").decode(head)
