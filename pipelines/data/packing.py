"""Packs examples into rows. They wait in a temporary file, since the rows' length depends on all of them."""

import shutil
import tempfile
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import numpy as np

from pipelines.data.corpus import HELD_OUT_ONE_IN
from pipelines.data.examples import COUNTED, FIRST, PRESENT, TOKEN, WORD
from pipelines.data.token_file import TokenWriter
from pipelines.data.tokenizing import Encoded
from tpu_ray.core import InputError

# Every evaluation goes through all of them.
MAX_HELD_OUT = 1000

_OPEN_ROWS = 256
_LENGTH_MULTIPLE = 64
_COPY_BYTES = 2**20
_TOO_LONG = "are too long for workload.seq_len={seq_len}, and are left out. The longest has {longest:,} tokens."
_UNANSWERED = "have no assistant's turn to learn from, and are left out."
_IN_PART = "have a message or a tool call that the model's chat template leaves out, and are trained on without it."


@dataclass(frozen=True)
class Packing:
    """What a workload that takes examples asks of their rows."""

    seq_len: int
    may_shorten: bool = False
    """Rows need be no longer than the longest example."""
    shares_rows: bool = True
    takes_text: bool = True
    """Otherwise text is read in windows."""


class Spool:
    """The examples of one split as words, in their order, and what was left out of them."""

    def __init__(self, file: IO[bytes], seq_len: int) -> None:
        self._file, self._seq_len = file, seq_len
        self.count = self.longest = self._longest_of_all = 0
        self._faults: dict[str, tuple[int, str]] = {}
        """How many examples have each, and where the first is."""

    def fill(self, records: Iterable[Encoded]) -> "Spool":
        rest = np.zeros(0, np.int64)
        for record in records:
            if record.counted is not None:
                self._add_whole(record, record.counted)
                continue
            # Each part of a long document begins with the last token of the part before, so all are predicted once.
            rest = np.concatenate([rest, record.tokens])
            while len(rest) > (1 if record.is_last else self._seq_len):
                self._add(rest[: self._seq_len + 1], True)
                rest = rest[self._seq_len :]
            rest = rest[:0] if record.is_last else rest
        return self

    def warnings(self, what: str) -> list[str]:
        total = self.count + sum(count for fault, (count, _) in self._faults.items() if fault != _IN_PART)
        sizes = {"seq_len": self._seq_len, "longest": self._longest_of_all}
        return [
            f"{count:,} of {total:,} {what} {fault.format(**sizes)} The first is at {place}."
            for fault, (count, place) in self._faults.items()
        ]

    def __iter__(self) -> Iterator[np.ndarray]:
        self._file.seek(0)
        while length := int.from_bytes(self._file.read(4), "little"):
            yield np.frombuffer(self._file.read(length * WORD.itemsize), WORD)

    def _add_whole(self, record: Encoded, counted: np.ndarray) -> None:
        self._longest_of_all = max(self._longest_of_all, len(counted))
        if not counted.any():
            self._note(_UNANSWERED, record)
        elif len(counted) > self._seq_len + 1:
            self._note(_TOO_LONG, record)
        else:
            self._add(record.tokens, counted)
            if not record.is_whole:
                self._note(_IN_PART, record)

    def _note(self, fault: str, record: Encoded) -> None:
        count, place = self._faults.get(fault, (0, record.place))
        self._faults[fault] = count + 1, place

    def _add(self, tokens: np.ndarray, counted: np.ndarray | bool) -> None:
        words = (tokens.astype(np.int64) | PRESENT | np.where(counted, COUNTED, 0)).astype(WORD)
        words[0] = words[0] & (TOKEN | PRESENT) | FIRST
        self._file.write(len(words).to_bytes(4, "little") + words.tobytes())
        self.count, self.longest = self.count + 1, max(self.longest, len(words))


def write_examples(
    train: Iterable[Encoded], held_out: Iterable[Encoded] | None, packing: Packing, writer: TokenWriter, scratch: Path
) -> dict[str, Any]:
    """Gives the rows' layout, the counts of examples, and warnings."""
    with ExitStack() as files:
        first, second, counts = (files.enter_context(tempfile.TemporaryFile(dir=scratch)) for _ in range(3))
        own = Spool(first, packing.seq_len).fill(train)
        given = Spool(second, packing.seq_len).fill(held_out or ())
        warnings = own.warnings("examples") + given.warnings("held-out examples")
        if held_out is not None and not given.count:
            raise InputError(" ".join(["The held-out data has no example that can be used.", *warnings]))
        if own.count < (needed := 1 if given.count else 2):
            problem = f"The data has {own.count} example(s) that can be used, and needs at least {needed}."
            raise InputError(" ".join([problem, *warnings]))
        seq_len = packing.seq_len
        if packing.may_shorten:
            seq_len = min(seq_len, -(-(max(own.longest, given.longest) - 1) // _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE)
        one_in = 0 if given.count else min(own.count, max(HELD_OUT_ONE_IN, -(-own.count // MAX_HELD_OUT)))

        def of_own(*, held: bool) -> Iterator[np.ndarray]:
            return (words for number, words in enumerate(own, 1) if bool(one_in and number % one_in == 0) == held)

        rows = []
        for examples in (of_own(held=False), of_own(held=True) if one_in else given):
            rows.append(0)
            for words in _rows(examples, seq_len + 1, packing.shares_rows):
                writer.tally(words & TOKEN)
                writer.write(words.tobytes().ljust((seq_len + 1) * WORD.itemsize, b"\0"))
                counts.write(int(np.count_nonzero(words & COUNTED)).to_bytes(4, "little"))
                rows[-1] += 1
        counts.seek(0)
        shutil.copyfileobj(counts, writer, _COPY_BYTES)
        held = own.count // one_in if one_in else 0
        shown = next(iter(own))
        return {
            "layout": {
                "seq_len": seq_len,
                "train_rows": rows[0],
                "eval_rows": rows[1],
                "shares_rows": packing.shares_rows,
            },
            "examples": [own.count - held, held or given.count],
            "one_in": one_in,
            "first": [(shown & TOKEN).tolist(), (shown & COUNTED > 0).tolist()],
            "warnings": warnings,
        }


def _rows(examples: Iterable[np.ndarray], width: int, shares_rows: bool) -> Iterator[np.ndarray]:
    """Best fit among a bounded number of open rows. The fullest is closed when there are too many."""
    rows: list[tuple[int, int, list[np.ndarray]]] = []
    for number, words in enumerate(examples):
        at = bisect_left(rows, len(words), key=lambda row: row[0])
        room, _, row = rows.pop(at) if at < len(rows) else (width, 0, [])
        insort(rows, (room - len(words), number, [*row, words]))
        if len(rows) > (_OPEN_ROWS if shares_rows else 0):
            yield np.concatenate(rows.pop(0)[2])
    yield from (np.concatenate(row) for _, _, row in rows)
