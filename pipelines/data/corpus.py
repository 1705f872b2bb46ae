"""A prepared corpus: small enough to send to every host, where it reads just the rows that the host owns."""

import os
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from tpu_ray.core import files
from tpu_ray.core.transfer import folder_on_this_host

if TYPE_CHECKING:
    from tpu_ray import Rows

HELD_OUT_ONE_IN = 20
# A prime, so that stripes don't fall in step with shards of equal size.
MAX_STRIPES = 251

Batch = dict[str, np.ndarray]
"""What the fine-tuning workloads take, for each row:

tokens     seq_len + 1 of them. Each but the last predicts the next.
positions  each predicting token's place in its own example, which is as far back as it may look.
weights    of each prediction. The loss is the mean over rows of the weighted sum, however the rows are split up.
lengths    how many of the predicted tokens are not padding.
"""


def token_dtype(vocab_size: int) -> np.dtype[Any]:
    """The narrowest type that holds every token. Little-endian, as the file moves between machines."""
    return np.dtype("<u1" if vocab_size <= 2**8 else "<u2" if vocab_size <= 2**16 else "<u4")


@lru_cache(2)
def epoch_order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng((seed, epoch)).permutation(count)


@dataclass(frozen=True)
class TokenData:
    """A token file, wherever a host finds it."""

    location: str
    """The token file, as the driver reaches it: an absolute path or a gs:// URL."""
    digest: str
    """SHA-256 of the token file."""
    vocab_size: int
    num_tokens: int
    unigram_entropy: float
    """In nats: the loss of the best model that ignores context."""
    copy: str | None = field(default=None, kw_only=True)
    """Once it is shipped, the folder in which each host finds the token file, and not at `location`."""
    report: tuple[str, ...] = field(default=(), kw_only=True, compare=False)
    """Lines that tell the user what was read."""
    warnings: tuple[str, ...] = field(default=(), kw_only=True, compare=False)

    @property
    def num_bytes(self) -> int:
        return self.num_tokens * token_dtype(self.vocab_size).itemsize

    def file_on_this_host(self) -> str:
        if self.copy:
            return os.path.join(folder_on_this_host(self.copy), os.path.basename(self.location))
        return self.location

    def _read(self, offsets: list[int], length: int, dtype: np.dtype[Any]) -> np.ndarray:
        """A row of `length` bytes from each offset."""
        file = self.file_on_this_host()
        data = b"".join(files.read_ranges(file, offsets, length)) if offsets else b""
        if len(data) != len(offsets) * length:
            raise OSError(f"The token file {file} has been cut short since it was prepared. Run again to rebuild it.")
        return np.frombuffer(data, dtype).reshape(len(offsets), length // dtype.itemsize)


@dataclass(frozen=True)
class Corpus(TokenData):
    """One long run of tokens, from which each row is a window."""

    min_tokens: int
    """The longest window that both splits are sure to hold."""
    eval_tokens: int = 0
    """At the end, from files of their own. With none, a part of the rest is held out."""
    in_epochs: bool = False
    is_tokenized_elsewhere: bool = False

    @property
    def seq_len(self) -> int:
        return self.min_tokens - 1

    @property
    def identity(self) -> str:
        """The same tokens are other data if another part of them is held out."""
        return f"{self.digest}, {self.eval_tokens} held out" if self.eval_tokens else self.digest

    def spans(self, split: Literal["train", "eval"]) -> list[range]:
        """The split's token positions.

        The corpus is cut into equal stripes and the end of each is held out, so both splits cover all of it.
        """
        total = self.num_tokens - self.eval_tokens
        if self.eval_tokens >= self.min_tokens:
            return [range(total, self.num_tokens) if split == "eval" else range(total)]
        held_out = max(self.min_tokens, total // HELD_OUT_ONE_IN)
        stripes = min(MAX_STRIPES, max(1, held_out // (2 * self.min_tokens)))
        spans = []
        for stripe in range(stripes):
            start, end = stripe * total // stripes, (stripe + 1) * total // stripes
            border = end - held_out // stripes
            spans.append(range(border, end) if split == "eval" else range(start, border))
        return spans

    def steps_per_epoch(self, batch_size: int) -> int:
        return -(-sum(map(self._windows_in, self.spans("train"))) // batch_size)

    def windows(self, rows: "Rows", length: int) -> np.ndarray:
        """`length` consecutive tokens for each row, as int32. No window crosses from one split into the other."""
        if not 0 < length <= self.min_tokens:
            raise ValueError(f"This corpus was prepared for windows of 1 to {self.min_tokens} tokens, not {length}.")
        spans, dtype, starts = self.spans(rows.split), token_dtype(self.vocab_size), []
        if self.in_epochs and rows.split == "train":
            starts = self._starts_in_epoch(rows, spans)
        else:
            for rng in rows.rngs():
                span = spans[rng.integers(len(spans))]
                starts.append(int(rng.integers(span.start, span.stop - length + 1)))
        return self._read([start * dtype.itemsize for start in starts], length * dtype.itemsize, dtype).astype(np.int32)

    def batch(self, rows: "Rows") -> Batch:
        shape = (len(rows), self.seq_len)
        return {
            "tokens": self.windows(rows, self.min_tokens),
            "positions": np.broadcast_to(np.arange(self.seq_len, dtype=np.int32), shape),
            "weights": np.full(shape, 1 / self.seq_len, np.float32),
            "lengths": np.full(len(rows), self.seq_len, np.int32),
        }

    def _windows_in(self, span: range) -> int:
        return -(-(len(span) - 1) // self.seq_len)

    def _starts_in_epoch(self, rows: "Rows", spans: list[range]) -> list[int]:
        """Windows lie end to end. A span's last one overlaps, and an epoch's last batch is filled up from its first."""
        firsts = np.cumsum([0, *map(self._windows_in, spans)])
        epoch, step = divmod(rows.step - 1, self.steps_per_epoch(rows.batch_size))
        order, starts = epoch_order(rows.seed, epoch, int(firsts[-1])), []
        for index in rows.indices:
            window = order[(step * rows.batch_size + index) % len(order)]
            at = int(np.searchsorted(firsts, window, "right")) - 1
            starts.append(
                int(min(spans[at].start + (window - firsts[at]) * self.seq_len, spans[at].stop - self.min_tokens))
            )
        return starts
