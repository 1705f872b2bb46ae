"""Token files, their cache, and the windows drawn from them."""

import json
import math
import os
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Barrier

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipelines.data import cache
from pipelines.data.corpus import Corpus
from pipelines.data.prepare import prepare_corpus
from pipelines.data.sources import standard_library
from tpu_ray import Rows
from tpu_ray.core.errors import InputError

TEXT = "the quick brown fox\n" * 100


class NumberTokenizer:
    """A word is its own token, so counting text shows where each window came from."""

    name = "numbers"
    end_of_document = 0

    def __init__(self, vocab_size):
        self.vocab_size = vocab_size
        self.pieces = []

    def encode(self, text):
        self.pieces.append(text)
        return np.array(text.split(), np.int64)

    def decode(self, tokens):
        return " ".join(map(str, tokens))


@pytest.fixture(autouse=True)
def _private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def source(tmp_path):
    (tmp_path / "a.txt").write_text(TEXT)
    return tmp_path / "a.txt"


def counting(source, count, vocab_size=2**17):
    source.write_text("".join(f"{number}\n" for number in range(count)))
    tokenizer = NumberTokenizer(vocab_size)
    return prepare_corpus(source, min_tokens=16, tokenizer=tokenizer), tokenizer


def rows(indices, split="train", seed=0, step=1):
    return Rows(seed, step, split, 1024, tuple(indices))


def prepare_and_tell_if_read(source, **options):
    calls = []
    return prepare_corpus(source, min_tokens=8, progress=lambda *call: calls.append(call), **options), bool(calls)


def record_of(corpus):
    [record] = Path(corpus.location).parent.glob("*.json")
    return record


def test_the_default_corpus_is_the_standard_library_without_its_tests():
    corpus = prepare_corpus(None, min_tokens=65)
    tokens = Path(corpus.location).read_bytes()
    assert Path(json.__file__).read_bytes() in tokens
    assert not [source for source in standard_library() if Path(source.location).match("test_*.py")]
    assert Path(np.__file__).read_bytes() not in tokens
    assert 3 < corpus.unigram_entropy < 3.5


def test_entropy_is_in_nats(source):
    source.write_text("a\n" * 50000)
    assert prepare_corpus(source, min_tokens=8).unigram_entropy == pytest.approx(math.log(2), abs=1e-3)


@pytest.mark.parametrize(("vocab_size", "width"), [(256, 1), (257, 2), (65536, 2), (65537, 4)])
def test_tokens_are_as_narrow_as_the_vocabulary_allows(source, vocab_size, width):
    corpus, tokenizer = counting(source, vocab_size, vocab_size)
    assert np.fromfile(corpus.location, f"<u{width}").tolist() == [*range(vocab_size), 0]
    assert corpus.num_bytes == os.path.getsize(corpus.location)
    assert all(piece.endswith("\n") for piece in tokenizer.pieces)


def test_a_token_outside_the_vocabulary_is_not_wrapped_round(source):
    with pytest.raises(ValueError, match="outside its vocabulary of 256"):
        counting(source, 257, vocab_size=256)


def test_a_row_depends_on_seed_step_and_index_alone(source):
    corpus, _ = counting(source, 20000)
    whole = corpus.windows(rows(range(8)), 16)
    assert (whole.dtype, whole.shape) == (np.int32, (8, 16))
    assert (np.diff(whole) == 1).all()
    assert (corpus.windows(rows([6, 2]), 16) == whole[[6, 2]]).all()
    assert corpus.windows(rows([]), 16).shape == (0, 16)
    assert (corpus.windows(rows(range(8), seed=1), 16) != whole).all()
    assert (corpus.windows(rows(range(8), step=2), 16) != whole).all()


def test_held_out_windows_come_from_all_over_and_are_never_trained_on(source):
    corpus, _ = counting(source, 20000)
    train, held_out = (corpus.windows(rows(range(1024), split), 16) for split in ("train", "eval"))
    # 0 is also the end of the document.
    assert set(train.flat) & set(held_out.flat) <= {0}
    for windows in (train, held_out):
        assert np.histogram(windows, bins=5, range=(0, 20000))[0] / windows.size == pytest.approx([0.2] * 5, abs=0.05)


@given(st.integers(1, 9000), st.integers(0, 300) | st.integers(0, 10**12))
def test_the_splits_share_out_every_token_in_spans_that_hold_a_window(min_tokens, spare):
    corpus = Corpus("", "", 256, 2 * min_tokens + spare, 0.0, min_tokens)
    spans = sorted(corpus.spans("train") + corpus.spans("eval"), key=lambda span: span.start)
    assert [0] + [span.stop for span in spans] == [span.start for span in spans] + [corpus.num_tokens]
    assert min(map(len, spans)) >= min_tokens


def test_windows_are_never_silently_wrong(source):
    corpus = prepare_corpus(source, min_tokens=8)
    with pytest.raises(ValueError, match="1 to 8 tokens, not 9"):
        corpus.windows(rows([0]), 9)
    os.truncate(corpus.location, 4)
    with pytest.raises(OSError, match="cut short"):
        corpus.windows(rows([0]), 8)


def test_progress_counts_up_to_the_size_of_the_sources(tmp_path):
    for name in "ab":
        (tmp_path / f"{name}.txt").write_text(TEXT * 300)
    calls = []
    prepare_corpus(tmp_path / "*.txt", min_tokens=8, progress=lambda *call: calls.append(call))
    total = 600 * len(TEXT)
    assert calls == sorted(calls)
    assert calls[0][0] < total / 2
    assert calls[-1] == (total, total)


def test_a_corpus_is_prepared_once(source, tmp_path):
    corpus, was_read = prepare_and_tell_if_read(source)
    assert was_read
    assert Path(corpus.location).is_relative_to(tmp_path / "cache/tpu-ray")
    assert prepare_and_tell_if_read(source) == (corpus, False)


def test_an_edit_is_noticed_even_with_the_same_size_and_time(source):
    before, status = prepare_corpus(source, min_tokens=8), source.stat()
    source.write_text(TEXT.upper())
    os.utime(source, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert prepare_corpus(source, min_tokens=8).digest != before.digest


DAMAGE = {
    "tokens deleted": lambda tokens, record: tokens.unlink(),
    "tokens cut": lambda tokens, record: os.truncate(tokens, 10),
    "tokens changed": lambda tokens, record: tokens.write_bytes(tokens.read_bytes().upper()),
    "record cut": lambda tokens, record: os.truncate(record, 10),
    "record of another shape": lambda tokens, record: record.write_text('{"version": 1, "tokens": []}'),
    "record of an older version": lambda tokens, record: record.write_text('{"version": 0}'),
}


@pytest.mark.parametrize("always_hashed_bytes", [0, cache.ALWAYS_HASHED_BYTES])
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_rebuilt(source, damage, always_hashed_bytes, monkeypatch):
    monkeypatch.setattr(cache, "ALWAYS_HASHED_BYTES", always_hashed_bytes)
    corpus = prepare_corpus(source, min_tokens=8)
    DAMAGE[damage](Path(corpus.location), record_of(corpus))
    assert prepare_and_tell_if_read(source) == (corpus, True)
    assert Path(corpus.location).read_text() == TEXT + "\0"


def test_a_newer_cache_is_refused(source):
    record_of(prepare_corpus(source, min_tokens=8)).write_text('{"version": 2}')
    with pytest.raises(InputError, match=r"newer tpu-ray .*data\.cache_dir"):
        prepare_corpus(source, min_tokens=8)


def test_an_unwritable_cache_names_the_setting(source):
    with pytest.raises(InputError, match=r"Can't write .*a\.txt/cache: Not a directory\. Set data\.cache_dir"):
        prepare_corpus(source, min_tokens=8, cache_dir=source / "cache")


def test_concurrent_runs_agree_and_leave_one_entry(source):
    both_writing = Barrier(2, timeout=60)
    with ThreadPoolExecutor() as pool:
        runs = [
            pool.submit(prepare_corpus, source, min_tokens=8, progress=lambda *_: both_writing.wait()) for _ in "ab"
        ]
    first, second = (run.result() for run in runs)
    assert sorted(path.suffix for path in Path(first.location).parent.iterdir()) == [".json", ".tokens"]
    assert prepare_and_tell_if_read(source) == (first, False) == (second, False)


def test_only_old_leftovers_of_killed_runs_are_removed(source, tmp_path):
    folder = tmp_path / "cache/tpu-ray/prepared-corpora"
    folder.mkdir(parents=True)
    for name in ("old", "in-use"):
        (folder / f"{name}.partial").touch()
    os.utime(folder / "old.partial", (0, 0))
    prepare_corpus(source, min_tokens=8)
    assert [path.stem for path in folder.glob("*.partial")] == ["in-use"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "unit"),
    [("lines.txt", TEXT), ("one-line.txt", "x" * 2000), ("a.jsonl", json.dumps({"text": TEXT}) + "\n")],
    ids=["lines", "one enormous line", "jsonl"],
)
def test_memory_does_not_grow_with_the_corpus(tmp_path, name, unit):
    def peak_bytes(units):
        (tmp_path / name).write_text(unit * units)
        tracemalloc.start()
        try:
            assert prepare_corpus(tmp_path / name, min_tokens=8).num_tokens > 2000 * units
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak_bytes(20000) < peak_bytes(1000) + 2**20 < 10 * 2**20


def test_hosts_import_nothing_heavy():
    code = "import sys, pipelines.data.delivery; print(*{'ray', 'jax', 'fsspec', 'hydra'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).strip() == b""
