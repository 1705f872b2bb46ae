"""Turns `data.path` into a cached token file. Runs on the driver, before any cluster starts."""

import hashlib
import json
import logging
import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import astuple

from pipelines.data.cache import Cache
from pipelines.data.corpus import Corpus
from pipelines.data.documents import read_documents
from pipelines.data.sources import SourceFile, find_sources, standard_library
from pipelines.data.token_file import TokenFile, write_tokens
from pipelines.data.tokenizer import ByteTokenizer, Tokenizer
from tpu_ray.core import InputError, files
from tpu_ray.core.files import Progress, default_cache_dir, shown

BUCKET_CACHE_FOLDER = ".tpu-ray"
# Linux stamps files from a clock that ticks at least this often.
_FILE_CLOCK_TICK_S = 0.01

log = logging.getLogger(__name__)


def prepare_corpus(
    path: str | os.PathLike[str] | None,
    *,
    text_field: str = "text",
    min_tokens: int,
    cache_dir: str | os.PathLike[str] | None = None,
    tokenizer: Tokenizer | None = None,
    progress: Progress | None = None,
) -> Corpus:
    """Tokenizes `path`, or Python's standard library for None, unless the cache has it already.

    `min_tokens` is the longest window that will be asked for. `progress` gets the bytes read and their total, as
    stored; it isn't called on a cache hit. Whatever the user can put right is an `InputError`.
    """
    if min_tokens < 1:
        raise InputError(f"A training sequence must have at least one token, not {min_tokens}.")
    tokenizer = tokenizer or ByteTokenizer()
    location = None if path is None else files.locate(path, "data.path")
    name = shown(location or "Python's standard library")
    sources = standard_library() if location is None else find_sources(location)
    caches = _caches(cache_dir, sources)
    key = _cache_key(sources, text_field, tokenizer)

    for cache in caches:
        if tokens := cache.find(key):
            break
    else:
        # An edit in the same tick as the one before it keeps the stamp. After this, any such edit is in what we read.
        time.sleep(_FILE_CLOCK_TICK_S)
        cache, tokens = _build(_documents(name, sources, text_field, progress), tokenizer, caches, key)

    if tokens.num_tokens < 2 * min_tokens:
        raise InputError(
            f"{name} is too short: it has {tokens.num_tokens:,} tokens and needs at least {2 * min_tokens:,}, "
            f"a sequence of {min_tokens:,} to train on and another to hold out. Add text, or use shorter sequences."
        )
    return Corpus(
        location=cache.location_of(tokens),
        digest=tokens.digest,
        vocab_size=tokenizer.vocab_size,
        num_tokens=tokens.num_tokens,
        unigram_entropy=tokens.unigram_entropy,
        min_tokens=min_tokens,
    )


def _caches(cache_dir: str | os.PathLike[str] | None, sources: list[SourceFile]) -> list[Cache]:
    """Best first. Hosts that may read the sources in a bucket may read a token file beside them."""
    if cache_dir is not None:
        return [Cache(files.locate(cache_dir, "data.cache_dir"))]
    local = Cache(default_cache_dir())
    if not files.is_remote(sources[0].location):
        return [local]
    folder = os.path.commonpath([os.path.dirname(source.location.removeprefix(files.GS)) for source in sources])
    return [Cache(f"{files.GS}{folder}/{BUCKET_CACHE_FOLDER}"), local]


def _cache_key(sources: list[SourceFile], text_field: str, tokenizer: Tokenizer) -> str:
    settings = (text_field, tokenizer.name, tokenizer.vocab_size, tokenizer.end_of_document)
    key = hashlib.sha256(json.dumps(settings).encode())
    for source in sources:
        key.update(json.dumps(astuple(source)).encode())
    return key.hexdigest()


def _documents(
    name: str, sources: list[SourceFile], text_field: str, progress: Progress | None
) -> Iterator[Iterable[str]]:
    total, finished, empty = sum(source.size for source in sources), 0, True

    def on_read(position: int) -> None:
        if progress:
            progress(min(finished + position, total), total)

    for source in sources:
        for document in read_documents(source.location, text_field, on_read):
            empty = False
            yield document
        finished += source.size
    if empty:
        raise InputError(f"{name} is empty: it holds no text.")
    on_read(0)


def _build(
    documents: Iterable[Iterable[str]], tokenizer: Tokenizer, caches: list[Cache], key: str
) -> tuple[Cache, TokenFile]:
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
                tokens = write_tokens(documents, tokenizer, file)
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
