"""Writes tokens to a file in constant memory, and keeps count of what it has written."""

import hashlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np

_BLOCK_TOKENS = 2**16


@dataclass(frozen=True)
class TokenFile:
    """What is known of a token file once it has been written."""

    digest: str
    num_bytes: int
    num_tokens: int
    unigram_entropy: float
    details: dict[str, Any] = field(default_factory=dict)
    """How it is laid out, and what the user is told about it."""


class TokenWriter:
    """Hashes what it writes, and tallies the tokens."""

    def __init__(self, file: IO[bytes], vocab_size: int) -> None:
        self._file, self._digest = file, hashlib.sha256()
        self._counts = np.zeros(vocab_size, np.int64)
        self._untallied: list[np.ndarray] = []
        self._num_untallied = 0
        self.num_tokens = 0

    def write(self, data: bytes) -> None:
        self._digest.update(data)
        self._file.write(data)

    def tally(self, tokens: np.ndarray) -> None:
        """Gathers short documents, since counting costs as much as the vocabulary is large, however few the tokens."""
        self._untallied.append(tokens)
        self._num_untallied += len(tokens)
        self.num_tokens += len(tokens)
        if self._num_untallied >= _BLOCK_TOKENS:
            self._catch_up()

    def write_all(self, blocks: Iterable[np.ndarray], dtype: np.dtype[Any]) -> None:
        for tokens in blocks:
            self.tally(tokens)
            self.write(tokens.astype(dtype).tobytes())

    def finish(self, details: dict[str, Any]) -> TokenFile:
        self._catch_up()
        shares = self._counts[self._counts > 0] / self.num_tokens
        entropy = float(-shares @ np.log(shares))
        return TokenFile(self._digest.hexdigest(), self._file.tell(), self.num_tokens, entropy, details)

    def _catch_up(self) -> None:
        block = np.concatenate([np.zeros(0, np.int64), *self._untallied], dtype=np.int64)
        if len(block) and not 0 <= block.min() <= block.max() < len(self._counts):
            raise ValueError(f"The tokenizer gave a token outside its vocabulary of {len(self._counts)}.")
        self._counts += np.bincount(block, minlength=len(self._counts))
        self._untallied, self._num_untallied = [], 0
