"""What turns text into tokens."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np


class Tokenizer(Protocol):
    """Turns text into tokens."""

    @property
    def name(self) -> str:
        """Part of the cache key: it must change whenever `encode` would give other tokens."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def end_of_document(self) -> int:
        """The token that follows each document."""

    def encode(self, text: str) -> np.ndarray:
        """The tokens of one piece of a document, with no special tokens added."""

    def decode(self, tokens: Sequence[int]) -> str: ...


class ByteTokenizer:
    """UTF-8 bytes. NUL ends a document, as no text file contains it."""

    name = "bytes"
    vocab_size = 256
    end_of_document = 0

    def encode(self, text: str) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8)

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(tokens).decode(errors="replace")
