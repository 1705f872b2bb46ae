"""Turns `data.path` into a cached token file. Runs on the driver, before any cluster starts."""

import hashlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np

from pipelines.data.cache import Cache
from pipelines.data.corpus import Corpus, token_dtype
from pipelines.data.examples import Examples
from pipelines.data.formats import LEGACY, Reading
from pipelines.data.packing import Packing, write_examples
from pipelines.data.pretrained_tokenizer import PretrainedTokenizer
from pipelines.data.records import FORMS, Reader, Record, Text
from pipelines.data.report import describe_example, describe_files
from pipelines.data.sources import SourceFile, find_sources, standard_library
from pipelines.data.splits import Splits, find_splits
from pipelines.data.token_file import TokenFile, TokenWriter
from pipelines.data.tokenizer import ByteTokenizer, Tokenizer
from pipelines.data.tokenizing import Encoder, encode_all
from tpu_ray.core import InputError, files
from tpu_ray.core.files import Progress, default_cache_dir, shown

Location = str | os.PathLike[str]

BUCKET_CACHE_FOLDER = ".tpu-ray"
# Linux stamps files from a clock that ticks at least this often.
_FILE_CLOCK_TICK_S = 0.01
_TOKENS_SHOWN = 48

log = logging.getLogger(__name__)


def prepare_corpus(
    path: Location | None,
    *,
    eval_path: Location | None = None,
    min_tokens: int,
    packing: Packing | None = None,
    cache_dir: Location | None = None,
    tokenizer: Tokenizer | None = None,
    progress: Progress | None = None,
    **how_to_read: Any,
) -> Corpus | Examples:
    """Tokenizes `path`, or Python's standard library for None, unless the cache has it already.

    `min_tokens` is the longest window that will be asked for. Only with `packing` can the result be `Examples`.
    `progress` gets the bytes read and their total, as stored; it isn't called on a cache hit. The other keywords are
    those of `Reading`. Whatever the user can put right is an `InputError`.
    """
    if min_tokens < 1:
        raise InputError(f"A training sequence must have at least one token, not {min_tokens}.")
    reading = Reading(**how_to_read)
    location = None if path is None else files.locate(path, "data.path")
    name, splits = shown(location or "Python's standard library"), _splits(location, eval_path, reading)
    job = _Tokenizing(name, splits, reading, tokenizer or ByteTokenizer(), packing, progress)
    caches, key = _caches(cache_dir, splits.train), job.cache_key()

    for cache in caches:
        if tokens := cache.find(key):
            break
    else:
        # An edit in the same tick as the one before it keeps the stamp. After this, any such edit is in what we read.
        time.sleep(_FILE_CLOCK_TICK_S)
        cache, tokens = _build(job.write, caches, key)

    details = tokens.details
    described: dict[str, Any] = {
        "location": cache.location_of(tokens),
        "digest": tokens.digest,
        "vocab_size": details["vocab_size"],
        "num_tokens": tokens.num_tokens,
        "unigram_entropy": tokens.unigram_entropy,
        "report": (*describe_files(splits, details["how"]), *details["lines"]),
        "warnings": tuple(details["warnings"]),
        **details["layout"],
    }
    if "train_rows" in described:
        return Examples(**described)
    corpus = Corpus(**described, min_tokens=min_tokens)
    _require_windows(corpus, name, is_held_out_given=eval_path is not None)
    return corpus


def _splits(location: str | None, eval_path: Location | None, reading: Reading) -> Splits:
    sources = standard_library() if location is None else find_sources(location)
    found = Splits(sources, [], []) if location is None or reading.format == LEGACY else find_splits(sources)
    if eval_path is None:
        return found
    given = find_splits(find_sources(files.locate(eval_path, "data.eval_path"), "data.eval_path"))
    held_out = given.held_out if given.has_train_split and given.held_out else [*given.train, *given.held_out]
    if not (train := [source for source in found.train if source not in held_out]):
        raise InputError("data.eval_path names all the files of data.path, so nothing is left to train on.")
    taken, others = {*train, *held_out}, (*found.held_out, *found.left_out, *given.train, *given.left_out)
    return Splits(train, held_out, [source for source in dict.fromkeys(others) if source not in taken])


def _require_windows(corpus: Corpus, name: str, *, is_held_out_given: bool) -> None:
    least, found = corpus.min_tokens, corpus.num_tokens - corpus.eval_tokens
    fix = "Add text, or use shorter sequences."
    if is_held_out_given and corpus.eval_tokens < least:
        raise InputError(f"data.eval_path has {corpus.eval_tokens:,} tokens, and needs at least {least:,}. {fix}")
    if found < (needed := least if corpus.eval_tokens >= least else 2 * least):
        raise InputError(
            f"{name} is too short: it has {found:,} tokens and needs at least {needed:,}, "
            f"a sequence of {least:,} to train on{' and another to hold out' * (needed > least)}. {fix}"
        )


@dataclass
class _Tokenizing:
    """All that decides a token file's content."""

    name: str
    splits: Splits
    reading: Reading
    tokenizer: Tokenizer
    packing: Packing | None
    progress: Progress | None
    _bytes_read: int = 0

    def cache_key(self) -> str:
        tokenizer = self.tokenizer
        settings = [astuple(self.reading), tokenizer.name, tokenizer.vocab_size, tokenizer.end_of_document]
        if self.packing and isinstance(tokenizer, PretrainedTokenizer):
            settings += [astuple(self.packing), tokenizer.template and astuple(tokenizer.template)]
        key = hashlib.sha256(json.dumps([*settings, len(self.splits.train)]).encode())
        for source in (*self.splits.train, *self.splits.held_out):
            key.update(json.dumps(astuple(source)).encode())
        return key.hexdigest()

    def write(self, file: IO[bytes], scratch: Path) -> TokenFile:
        reader = Reader(self.reading)
        train, held_out = (self._records(reader, own) for own in (self.splits.train, self.splits.held_out))
        if (first := next(train, None)) is None:
            raise InputError(f"{self.name} is empty: it holds no text.")
        train, is_ids = chain([first], train), isinstance(first, np.ndarray)
        if self.reading.token_dtype and not is_ids:
            raise InputError(f"data.token_dtype is for raw token files, but {self.name} holds {FORMS[type(first)]}.")
        vocab_size = self._vocab_of_ids() if is_ids else self.tokenizer.vocab_size
        writer = TokenWriter(file, vocab_size)
        if is_ids or (isinstance(first, Text) and not (self.packing and self.packing.takes_text)):
            details = self._write_flat(first, train, held_out, writer, token_dtype(vocab_size))
        else:
            details = self._write_packed(first, train, held_out, writer, scratch)
        self._report_progress(0)
        details["lines"][:0] = [f"  Skipped: {reader.blank:,} blank record(s)"] * bool(reader.blank)
        return writer.finish(details | {"vocab_size": vocab_size, "how": reader.describe()})

    def _write_flat(
        self, first: Record, train: Iterator[Record], held: Iterator[Record], writer: TokenWriter, dtype: np.dtype[Any]
    ) -> dict[str, Any]:
        encoder, ends = Encoder(self.tokenizer), []
        for records in (train, held):
            writer.write_all((own.tokens for own in encode_all(records, encoder)), dtype)
            ends.append(writer.num_tokens)
        is_ids = isinstance(first, np.ndarray)
        tokens = encoder.encode(first).tokens[:_TOKENS_SHOWN].tolist()
        decode = _as_numbers if is_ids and isinstance(self.tokenizer, ByteTokenizer) else self.tokenizer.decode
        held_out = f"and {ends[1] - ends[0]:,} are held out" if ends[1] > ends[0] else "of which 5% are held out"
        lines = [f"  {ends[0]:,} tokens, {held_out}", describe_example(tokens, [True] * len(tokens), decode)]
        layout = {"eval_tokens": ends[1] - ends[0], "is_tokenized_elsewhere": is_ids}
        return {"layout": layout, "lines": lines, "warnings": []}

    def _write_packed(
        self, first: Record, train: Iterator[Record], held: Iterator[Record], writer: TokenWriter, scratch: Path
    ) -> dict[str, Any]:
        tokenizer = self.tokenizer
        if not (self.packing and isinstance(tokenizer, PretrainedTokenizer)):
            raise InputError(
                f"{self.name} holds {FORMS[type(first)]}, but this workload takes only text. "
                "Use workload=finetune or hf_causal_lm, or name a field of text with data.text_field."
            )
        encoder = Encoder(tokenizer, tuple(tokenizer.start))
        held_out = encode_all(held, encoder) if self.splits.held_out else None
        found = write_examples(encode_all(train, encoder), held_out, self.packing, writer, scratch)
        layout, (examples, held_examples) = found["layout"], found["examples"]
        share = writer.num_tokens / ((layout["train_rows"] + layout["eval_rows"]) * (layout["seq_len"] + 1))
        which = f", one in every {found['one_in']:,}" * bool(found["one_in"])
        counts = (
            f"  {examples:,} examples in {layout['train_rows']:,} rows of {layout['seq_len']:,} tokens, "
            f"{share:.0%} full. {held_examples:,} more are held out{which}"
        )
        lines = [counts, describe_example(found["first"][0], found["first"][1], tokenizer.decode)]
        return {"layout": layout | {"is_text": isinstance(first, Text)}, "lines": lines, "warnings": found["warnings"]}

    def _vocab_of_ids(self) -> int:
        """With no tokenizer of a model's, it is as large as the ids need, which takes one more pass."""
        reader, most = Reader(self.reading), 0
        for source in (*self.splits.train, *self.splits.held_out):
            blocks = (own for own in reader.read(source.location, lambda _: None) if isinstance(own, np.ndarray))
            most = max(most, max((int(block.max()) for block in blocks), default=0))
            if not isinstance(self.tokenizer, ByteTokenizer) and most >= self.tokenizer.vocab_size:
                raise InputError(
                    f"{shown(source.location)} has the token id {most:,}, but the model's tokenizer has only "
                    f"{self.tokenizer.vocab_size:,} tokens. Was it made with another tokenizer?"
                )
        return max(most + 1, self.tokenizer.vocab_size)

    def _records(self, reader: Reader, sources: list[SourceFile]) -> Iterator[Record]:
        for source in sources:
            yield from reader.read(source.location, self._report_progress)
            self._bytes_read += source.size

    def _report_progress(self, position: int) -> None:
        if self.progress:
            self.progress(min(self._bytes_read + position, self._total_bytes), self._total_bytes)

    @cached_property
    def _total_bytes(self) -> int:
        return sum(source.size for source in (*self.splits.train, *self.splits.held_out))


def _as_numbers(tokens: Sequence[int]) -> str:
    return " ".join(map(str, tokens))


def _caches(cache_dir: Location | None, sources: list[SourceFile]) -> list[Cache]:
    """Best first. Hosts that may read the sources in a bucket may read a token file beside them."""
    if cache_dir is not None:
        return [Cache(files.locate(cache_dir, "data.cache_dir"))]
    local = Cache(default_cache_dir())
    if not files.is_remote(sources[0].location):
        return [local]
    folder = os.path.commonpath([os.path.dirname(source.location.removeprefix(files.GS)) for source in sources])
    return [Cache(f"{files.GS}{folder}/{BUCKET_CACHE_FOLDER}"), local]


def _build(write: Callable[[IO[bytes], Path], TokenFile], caches: list[Cache], key: str) -> tuple[Cache, TokenFile]:
    cache, *fallbacks = caches
    if files.is_remote(cache.root):
        try:
            cache.check_writable()
        except OSError as error:
            if not fallbacks:
                raise _unwritable(cache, error) from error
            log.warning(
                "Can't write to %s (%s). The token file stays on this machine, and will be shipped to the hosts.",
                shown(cache.root),
                files.reason(error),
            )
            cache = fallbacks[0]
    staging = Cache(default_cache_dir()) if files.is_remote(cache.root) else cache
    writing_to = staging
    try:
        with staging.scratch_file() as scratch:
            with scratch.open("xb") as file:
                tokens = write(file, scratch.parent)
                file.flush()
                os.fsync(file.fileno())
            writing_to = cache
            cache.add(key, tokens, scratch)
    except OSError as error:
        raise _unwritable(writing_to, error, is_staging=writing_to is not cache) from error
    return cache, tokens


def _unwritable(cache: Cache, error: OSError, *, is_staging: bool = False) -> InputError:
    setting = "XDG_CACHE_HOME" if is_staging else "data.cache_dir"
    return InputError(
        f"Can't write the token file to {shown(cache.root)}: {files.reason(error)}. "
        f"Set {setting} to a place that you can write to and that has room."
    )
