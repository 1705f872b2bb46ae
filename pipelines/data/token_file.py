"""Writes documents as one flat array of tokens, in constant memory."""

import hashlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np

from pipelines.data.corpus import token_dtype
from pipelines.data.tokenizer import Tokenizer

_BLOCK_TOKENS = 2**16


@dataclass(frozen=True)
class TokenFile:
    """What is known of a token file once it has been written."""

    digest: str
    num_bytes: int
    num_tokens: int
    unigram_entropy: float


def write_tokens(documents: Iterable[Iterable[str]], tokenizer: Tokenizer, file: IO[bytes]) -> TokenFile:
    dtype = token_dtype(tokenizer.vocab_size)
    digest = hashlib.sha256()
    counts = np.zeros(tokenizer.vocab_size, np.int64)
    for block in _blocks(documents, tokenizer):
        if block.min() < 0 or block.max() >= tokenizer.vocab_size:
            raise ValueError(f"Tokenizer {tokenizer.name} gave a token outside its vocabulary of {len(counts)}.")
        counts += np.bincount(block, minlength=len(counts))
        stored = block.astype(dtype).tobytes()
        digest.update(stored)
        file.write(stored)
    num_tokens = int(counts.sum())
    shares = counts[counts > 0] / num_tokens
    return TokenFile(digest.hexdigest(), num_tokens * dtype.itemsize, num_tokens, float(-shares @ np.log(shares)))


def _blocks(documents: Iterable[Iterable[str]], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    """Gathers short documents, since counting costs as much as the vocabulary is large, however few the tokens."""
    gathered, length = [], 0
    for tokens in _encode(documents, tokenizer):
        if len(tokens):
            gathered.append(tokens)
            length += len(tokens)
        if length >= _BLOCK_TOKENS:
            yield np.concatenate(gathered, dtype=np.int64)
            gathered, length = [], 0
    if gathered:
        yield np.concatenate(gathered, dtype=np.int64)


def _encode(documents: Iterable[Iterable[str]], tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    end = np.array([tokenizer.end_of_document])
    for document in documents:
        yield from map(tokenizer.encode, document)
        yield end
