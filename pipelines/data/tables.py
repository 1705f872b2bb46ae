"""The rows of CSV, TSV, Parquet and Arrow files, one at a time, each with its place in the file."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

from pipelines.data.decoding import OnRead, opened, read_text
from pipelines.data.formats import DELIMITERS, Reading
from pipelines.data.json_files import MAX_RECORD_CHARACTERS
from tpu_ray.core import InputError
from tpu_ray.core.files import shown

Choose = Callable[[list[str]], tuple[str, ...]]
"""Takes the columns' names, and gives those that are to be read. It raises if they are not there."""

_LINES_ABOVE_HEADER = 20
_ROWS_AT_A_TIME = 256
_BUFFER_BYTES = 2**20


def delimited_rows(
    location: str, delimiter: str, reading: Reading, choose: Choose, on_read: OnRead
) -> Iterator[tuple[str, dict[str, str]]]:
    """A spreadsheet may have put a title above the header, and used another delimiter than this usual one."""
    csv.field_size_limit(MAX_RECORD_CHARACTERS)
    name, lines = shown(location), _lines(read_text(location, reading.encoding, on_read))
    top = list(islice(lines, _LINES_ABOVE_HEADER))
    if not "".join(top).strip():
        return
    skipped, delimiter = _find_header(top, delimiter, reading)
    quoting = csv.QUOTE_MINIMAL if delimiter != "\t" or _is_quoted(location, reading) else csv.QUOTE_NONE
    # Otherwise a space that begins a cell is kept, as a completion's often has to be.
    is_spaced = 0 < top[skipped].count(delimiter) == top[skipped].count(f"{delimiter} ")
    dialect: dict[str, Any] = {"delimiter": delimiter, "quoting": quoting, "skipinitialspace": is_spaced}
    rows = csv.reader(chain(top[skipped:], lines), strict=True, **dialect)
    line = skipped + 1
    try:
        header = next(rows)
        names = reading.column_names(header)
        columns = {field: names.index(field) for field in _chosen(names, choose, name)}
        line, width = skipped + rows.line_num + 1, 1 + max(at for at, own in enumerate(header) if own.strip())
        for row in rows:
            # Files joined with `cat` repeat their header.
            if "".join(row).strip() and [row[0].lstrip("\ufeff"), *row[1:]] != header:
                if len(row) < width or "".join(row[len(header) :]).strip():
                    raise csv.Error(f"it has {len(row)} cells, and the header has {len(header)}")
                yield f"line {line}", {field: row[column] for field, column in columns.items()}
            line = skipped + rows.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{name}, line {line}: {error}. A cell that holds {delimiter!r}, a quote or a line end "
            "must be in double quotes, with its own quotes doubled."
        ) from None


def arrow_rows(location: str, is_parquet: bool, choose: Choose, on_read: OnRead) -> Iterator[tuple[str, Any]]:
    # Not at the top, since most runs never need them.
    import pyarrow
    import pyarrow.parquet

    name, number = shown(location), 0
    with opened(location) as file:
        try:
            if is_parquet:
                table = pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
                columns = _chosen(table.schema_arrow.names, choose, name)
                batches = table.iter_batches(_ROWS_AT_A_TIME, columns=columns, use_threads=False)
            else:
                is_stream = file.read(6) != b"ARROW1"
                file.seek(0)
                table = (pyarrow.ipc.open_stream if is_stream else pyarrow.ipc.open_file)(file)
                columns = _chosen(table.schema.names, choose, name)
                batches = table if is_stream else map(table.get_batch, range(table.num_record_batches))
            for batch in batches:
                on_read(file.tell())
                for first in range(0, len(batch), _ROWS_AT_A_TIME):
                    for row in batch.select(columns).slice(first, _ROWS_AT_A_TIME).to_pylist():
                        number += 1
                        # A table's null is an empty cell.
                        yield f"row {number}", {field: "" if cell is None else cell for field, cell in row.items()}
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise InputError(f"{name} is damaged, or was compressed as a whole: {shown(error)}") from None


def _chosen(names: list[str], choose: Choose, name: str) -> list[str]:
    try:
        fields = choose(names)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    if twice := [field for field in fields if names.count(field) > 1]:
        raise InputError(f"{name} has two columns called {twice[0]!r}. Rename one.")
    return [*fields, *(own for own in ("system", "tools") if own in names and own not in fields)]


def _lines(chunks: Iterable[str]) -> Iterator[str]:
    unfinished: list[str] = []
    for chunk in chunks:
        for line in io.StringIO(chunk, newline="\n"):
            unfinished.append(line)
            if line.endswith("\n"):
                yield "".join(unfinished)
                unfinished = []
    if unfinished:
        yield "".join(unfinished)


def _find_header(top: list[str], usual: str, reading: Reading) -> tuple[int, str]:
    """Its index and its delimiter. With no field to train on, it is the first line, for the error to list."""

    def filled(line: str, delimiter: str) -> list[str]:
        return [cell for cell in next(csv.reader([line], delimiter=delimiter), []) if cell.strip()]

    lines = {index: line for index, line in enumerate(top) if not re.fullmatch(r"\s*|sep=.\s*", line)}
    for index, line in lines.items():
        for delimiter in (usual, *DELIMITERS):
            cells, above = filled(line, delimiter), (own for at, own in lines.items() if at < index)
            # A title is narrower than the header. Otherwise this is a row of data that happens to say `text`.
            if reading.choose_fields(reading.column_names(cells)) and all(
                len(filled(own, delimiter)) < len(cells) for own in above
            ):
                return index, delimiter
    index = next(iter(lines), 0)
    return index, max((usual, *DELIMITERS), key=top[index].count)


def _is_quoted(location: str, reading: Reading) -> bool:
    """Spreadsheets quote the cells of a TSV file. Other programs don't, and a cell may then begin with a quote."""
    rows, doubtful, line = csv.reader(_lines(read_text(location, reading.encoding)), delimiter="\t", strict=True), 0, 1
    try:
        for row in rows:
            lines = "\t".join(row).split("\n")
            if len(lines) > 1 and len(row) > 1 and all(own.count("\t") == len(row) - 1 for own in lines):
                doubtful = doubtful or line
            line = rows.line_num + 1
    except csv.Error:
        return False
    if doubtful:
        raise InputError(
            f"{shown(location)}, line {doubtful}: this may be one quoted cell of several lines, or several rows with "
            "quotes in their text. Save the data as CSV or JSON Lines."
        )
    return True
