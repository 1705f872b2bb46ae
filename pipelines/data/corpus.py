"""A prepared corpus: small enough to send to every host, where it reads just the rows that the host owns."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from tpu_ray.core import files
from tpu_ray.core.transfer import folder_on_this_host

if TYPE_CHECKING:
    from tpu_ray import Rows

HELD_OUT_ONE_IN = 20
# A prime, so that stripes don't fall in step with shards of equal size.
MAX_STRIPES = 251


def token_dtype(vocab_size: int) -> np.dtype[Any]:
    """The narrowest type that holds every token. Little-endian, as the file moves between machines."""
    return np.dtype("<u1" if vocab_size <= 2**8 else "<u2" if vocab_size <= 2**16 else "<u4")


@dataclass(frozen=True)
class Corpus:
    """A token file, and how a host finds its rows in it."""

    location: str
    """The token file, as the driver reaches it: an absolute path or a gs:// URL."""
    digest: str
    """SHA-256 of the token file."""
    vocab_size: int
    num_tokens: int
    unigram_entropy: float
    """In nats: the loss of the best model that ignores context."""
    min_tokens: int
    """The longest window that both splits are sure to hold."""
    copy: str | None = None
    """Once it is shipped, the folder in which each host finds the token file, and not at `location`."""

    @property
    def num_bytes(self) -> int:
        return self.num_tokens * token_dtype(self.vocab_size).itemsize

    def file_on_this_host(self) -> str:
        if self.copy:
            return os.path.join(folder_on_this_host(self.copy), os.path.basename(self.location))
        return self.location

    def spans(self, split: Literal["train", "eval"]) -> list[range]:
        """The split's token positions.

        The corpus is cut into equal stripes and the end of each is held out, so both splits cover all of it.
        """
        held_out = max(self.min_tokens, self.num_tokens // HELD_OUT_ONE_IN)
        stripes = min(MAX_STRIPES, max(1, held_out // (2 * self.min_tokens)))
        spans = []
        for stripe in range(stripes):
            start, end = stripe * self.num_tokens // stripes, (stripe + 1) * self.num_tokens // stripes
            border = end - held_out // stripes
            spans.append(range(border, end) if split == "eval" else range(start, border))
        return spans

    def windows(self, rows: "Rows", length: int) -> np.ndarray:
        """`length` consecutive tokens for each row, as int32. No window crosses from one split into the other."""
        if not 0 < length <= self.min_tokens:
            raise ValueError(f"This corpus was prepared for windows of 1 to {self.min_tokens} tokens, not {length}.")
        spans, dtype, file = self.spans(rows.split), token_dtype(self.vocab_size), self.file_on_this_host()
        offsets = []
        for rng in rows.rngs():
            span = spans[rng.integers(len(spans))]
            offsets.append(int(rng.integers(span.start, span.stop - length + 1)) * dtype.itemsize)
        tokens = b"".join(files.read_ranges(file, offsets, length * dtype.itemsize))
        if len(tokens) != len(rows) * length * dtype.itemsize:
            raise OSError(f"The token file {file} has been cut short since it was prepared. Run again to rebuild it.")
        return np.frombuffer(tokens, dtype).reshape(len(rows), length).astype(np.int32)
