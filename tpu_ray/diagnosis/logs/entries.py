"""Turns a log of structured entries, such as an export from Cloud Logging, into the lines that were printed."""

import csv
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, groupby, islice
from typing import Any, NamedTuple

import yaml

from tpu_ray.diagnosis.logs.windows import CHUNK_BYTES, blocks

_TEXT = ("textPayload", "jsonPayload.message", "jsonPayload.msg", "jsonPayload.log", "message", "msg", "log")
_TRACEBACK = ("jsonPayload.exc_info", "jsonPayload.stack_trace", "jsonPayload.exception", "exc_info", "stack_trace")
_TIME = ("timestamp", "time")
_PREFIXES = {
    "resource.labels.pod_name": "[pod/{}] ",
    "resource.labels.worker_id": "[host {}] ",
    "resource.labels.instance_id": "[vm/{}] ",
}
_JSON = re.compile(r'\s*\[?\s*\{\s*"')
_CSV_HEADER = re.compile(r'(?:[\w./"-]+,)*"?(?:textPayload|jsonPayload\.message)"?(?:,[\w./"-]+)*\r?\n')
_YAML = re.compile(r"---\r?\n(?:.*\n){0,12}?insertId: ")
_BETWEEN_ENTRIES = re.compile(r"(?:[\s,\]]|\[(?=\s*\{))*")
# Entries are put in order of time among this many, which bounds the memory.
_SORTED_TOGETHER = 500_000


class _Entry(NamedTuple):
    """What one process printed at one time."""

    time: str
    lines: str


def printed_text(pieces: Iterator[str]) -> Iterator[str]:
    """Any other log is passed on as it is."""
    text = blocks(pieces)
    start = next(text)
    text = chain([start], text)
    if _JSON.match(start):
        records = _json_records(text)
    elif _CSV_HEADER.match(start):
        csv.field_size_limit(2**31 - 1)
        records = iter(csv.DictReader(line.replace("\r", "") for line in _lines(text)))
    elif _YAML.match(start):
        records = _yaml_records(text)
    else:
        yield from text
        return
    entries = _entries(records)
    while batch := list(islice(entries, _SORTED_TOGETHER)):
        # `gcloud logging read` gives the newest first, and lines that were printed together share a time.
        in_order = batch[::-1] if batch[0].time > batch[-1].time else batch
        yield from (entry.lines for entry in sorted(in_order, key=lambda entry: entry.time))


def _lines(text: Iterable[str]) -> Iterator[str]:
    return (line for block in text for line in re.findall(r".*\n|.+", block))


def _json_records(text: Iterator[str]) -> Iterator[Any]:
    """Those of a list, or one to a line. A line that is no JSON is a record by itself."""
    pending, at, decoder = "", 0, json.JSONDecoder()
    while True:
        # Cloud Logging's longest entry is half of this.
        while len(pending) - at < CHUNK_BYTES and (more := next(text, None)) is not None:
            pending, at = pending[at:] + more, 0
        start = _BETWEEN_ENTRIES.match(pending, at).end()  # type: ignore[union-attr]
        if start == len(pending):
            return
        record, end = None, start
        if pending.startswith("{", start):
            with suppress(ValueError, RecursionError):
                record, end = decoder.raw_decode(pending, start)
        if record is None:
            start, end = max(at, pending.rfind("\n", at, start) + 1), pending.find("\n", start) + 1 or len(pending)
            record = pending[start:end]
        yield record
        at = end


def _yaml_records(text: Iterator[str]) -> Iterator[Any]:
    for is_separator, lines in groupby(_lines(text), lambda line: line.rstrip() == "---"):
        if not is_separator:
            document = "".join(lines)
            try:
                yield yaml.load(document, yaml.BaseLoader)
            except yaml.YAMLError:
                yield document


def _entries(records: Iterable[Any]) -> Iterator[_Entry]:
    time = ""
    for record in records:
        fields = dict(_flat(record)) if isinstance(record, Mapping) else {"message": str(record)}
        time = next((fields[name].removesuffix("Z") for name in _TIME if name in fields), time)
        prefix = next((form.format(fields[name]) for name, form in _PREFIXES.items() if name in fields), "")
        # Without a message, as in an audit log, any field may say what happened.
        parts = [fields[name] for name in (*_TEXT, *_TRACEBACK) if name in fields] or list(fields.values())
        lines = (line for part in parts for line in part.rstrip("\n").split("\n"))
        yield _Entry(time, "".join(f"{prefix}{line}\n" for line in lines))


def _flat(record: Mapping[Any, Any], above: str = "") -> Iterator[tuple[str, str]]:
    """With the names that a CSV export gives its columns."""
    for name, value in record.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{above}{name}.")
        elif value not in (None, ""):
            yield f"{above}{name}", str(value)
