"""Examples, packed into rows when they were prepared. A host reads just the rows that it owns."""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from pipelines.data.corpus import Batch, TokenData, epoch_order

if TYPE_CHECKING:
    from tpu_ray import Rows

# The file has the rows to train on, the held-out rows, and then for each row how many of its tokens are counted.
# A row is seq_len + 1 words. Each is a token with these flags, and padding is a word of 0.
WORD = np.dtype("<u4")
COUNTED, FIRST, PRESENT = 1 << 31, 1 << 30, 1 << 29
TOKEN = PRESENT - 1


@dataclass(frozen=True)
class Examples(TokenData):
    """A file of packed rows, and which of them each step gets."""

    seq_len: int
    train_rows: int
    eval_rows: int
    shares_rows: bool
    """A row may hold several examples."""
    is_text: bool
    """Its examples are documents, and count throughout."""
    eval_batches: int | None = None
    """How many an evaluation takes. None is as many as hold all held-out rows."""

    @property
    def num_bytes(self) -> int:
        return (self.train_rows + self.eval_rows) * (self.seq_len + 2) * WORD.itemsize

    @property
    def identity(self) -> str:
        return f"{self.digest}, {self.eval_rows} held out"

    def steps_per_epoch(self, batch_size: int) -> int:
        return -(-self.train_rows // batch_size)

    def batches_to_evaluate(self, batch_size: int) -> int:
        whole = -(-self.eval_rows // batch_size)
        return whole if self.eval_batches is None else min(whole, self.eval_batches)

    def batch(self, rows: "Rows") -> Batch:
        """Where a batch has fewer rows than places, the rest are padding."""
        numbers, total = self._row_numbers(rows)
        own = [at for at, index in enumerate(rows.indices) if index < len(numbers)]
        width, words = (self.seq_len + 1) * WORD.itemsize, np.zeros((len(rows), self.seq_len + 1), WORD)
        words[own] = self._read([int(numbers[rows.indices[at]]) * width for at in own], width, WORD)
        places = np.arange(self.seq_len)
        starts_anew = (words[:, :-1] & FIRST > 0) | (words[:, :-1] == 0)
        return {
            "tokens": (words & TOKEN).astype(np.int32),
            "positions": (places - np.maximum.accumulate(np.where(starts_anew, places, 0), axis=1)).astype(np.int32),
            "weights": ((words[:, 1:] & COUNTED > 0) * (rows.batch_size / max(1.0, total))).astype(np.float32),
            "lengths": np.count_nonzero(words[:, 1:], axis=1).astype(np.int32),
        }

    def _row_numbers(self, rows: "Rows") -> tuple[np.ndarray, float]:
        """Those of the global batch, and the number of counted tokens that its loss is divided by."""
        size = rows.batch_size
        if rows.split == "eval":
            batches = self.batches_to_evaluate(size)
            taken = self.train_rows + epoch_order(0, 0, self.eval_rows)[: batches * size]
            # Each batch is divided by the same number, so the mean of the batches is the mean of the tokens.
            return taken[(rows.step - 1) * size : rows.step * size], self._counts[taken].sum() / max(1, batches)
        steps = self.steps_per_epoch(size)
        epoch, step = divmod(rows.step - 1, steps)
        # Evenly, since a last batch of one row would move the weights as far as a full one.
        first, last = (own * self.train_rows // steps for own in (step, step + 1))
        numbers = epoch_order(rows.seed, epoch, self.train_rows)[first:last]
        return numbers, float(self._counts[numbers].sum())

    @cached_property
    def _counts(self) -> np.ndarray:
        length = (self.train_rows + self.eval_rows) * WORD.itemsize
        counts: np.ndarray = self._read([self.num_bytes - length], length, WORD)[0]
        return counts
