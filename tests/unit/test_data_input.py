"""What `data.path` accepts, and what it says about the rest."""

import bz2
import gzip
import io
import json
import os
import random
import re
import tarfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipelines.data import decoding, json_files, records
from pipelines.data.prepare import prepare_corpus
from tpu_ray.core.errors import InputError

LINES = [f"Line {number}: café, naïve, 東京 and 🙂 \u2028 \x85 all stay." for number in range(40)]
TEXT = "".join(f"{line}\n" for line in LINES)
JSONL = "".join(json.dumps({"id": 1, "text": line}, ensure_ascii=False) + "\n" for line in LINES)

SAVED_AS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "no final newline": lambda text: text[:-1].encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "two gzip members": lambda text: gzip.compress(text[:99].encode()) + gzip.compress(text[99:].encode()),
    "gzipped notepad": lambda text: gzip.compress(text.replace("\n", "\r\n").encode("utf-16")),
    **{
        f"{encoding}{' with bom' * len(mark)}": lambda text, e=encoding, m=mark: (m + text).encode(e)
        for encoding in ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
        for mark in ("", "\ufeff")
    },
}


@pytest.fixture(autouse=True)
def _in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))
    monkeypatch.chdir(tmp_path)


def write(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return name


def tokens_of(path, **options):
    return Path(prepare_corpus(path, min_tokens=1, **options).location).read_bytes()


def as_documents(*texts):
    return b"".join(text.encode() + b"\0" for text in texts)


def tar_of(content):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as archive:
        member = tarfile.TarInfo("a.txt")
        member.size = len(content)
        archive.addfile(member, io.BytesIO(content))
    return packed.getvalue()


@pytest.mark.parametrize("form", SAVED_AS)
def test_how_a_file_was_saved_does_not_change_its_tokens(form):
    assert tokens_of(write("a.txt", SAVED_AS[form](TEXT))) == as_documents(TEXT)
    assert tokens_of(write("a.jsonl", SAVED_AS[form](JSONL))) == as_documents(*LINES)


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
@pytest.mark.parametrize("line", ["Съешь ещё этих булок.\n", "我们在这里训练一个模型。 ok\n"])
def test_a_file_with_no_mark_need_not_start_in_ascii(encoding, line):
    assert tokens_of(write("a.txt", (line * 50).encode(encoding))) == as_documents(line * 50)


@pytest.mark.parametrize("encoding", ["utf-32-le", "utf-32-be"])
def test_utf_32_with_no_mark_needs_no_ascii_at_all(encoding):
    text = "我们在这里训练一个模型。" * 50 + "\n"
    assert tokens_of(write("a.txt", text.encode(encoding))) == as_documents(text)


@pytest.mark.parametrize("form", ["crlf", "utf-16-le with bom", "gzipped notepad"])
def test_characters_and_line_ends_may_straddle_chunks(form, monkeypatch):
    monkeypatch.setattr(decoding, "CHUNK_BYTES", 7)
    monkeypatch.setattr(records, "PIECE_CHARACTERS", 11)
    assert tokens_of(write("a.txt", SAVED_AS[form](TEXT))) == as_documents(TEXT)
    assert tokens_of(write("a.jsonl", SAVED_AS[form](JSONL))) == as_documents(*LINES)


@pytest.mark.parametrize("name", ["a.json", "a.ndjson", "A.JSONL", "a.jsonl.gz", "A.JSON.GZ", "part-00000"])
def test_json_lines_goes_by_many_names(name):
    assert tokens_of(write(name, JSONL)) == as_documents(*LINES)


@pytest.mark.parametrize("name", ["a.txt", "a.jsonl.txt"])
def test_records_in_a_txt_file_are_records_unless_the_format_is_given(name):
    assert tokens_of(write(name, JSONL)) == as_documents(*LINES)
    assert tokens_of(name, format="text") == tokens_of(name, format="legacy") == as_documents(JSONL)


@pytest.mark.parametrize(
    "text", ['{"quoted": it is not JSON\nmore\n', "Some words, text, more\nand a line\n", "[1] x\n"]
)
def test_prose_that_starts_like_records_is_text(text):
    assert tokens_of(write("a.txt", text)) == as_documents(text)


def test_blank_lines_blank_documents_and_joined_files_add_nothing():
    untidy = "\n" + JSONL.replace("\n", '\n \t\n\n{"text": ""}\n\ufeff')
    assert tokens_of(write("a.jsonl", untidy)) == as_documents(*LINES)


def test_text_field_chooses_the_field():
    write("a.jsonl", '{"text": "one", "body": "two"}')
    assert tokens_of("a.jsonl") == as_documents("one")
    assert tokens_of("a.jsonl", text_field="body") == as_documents("two")


@pytest.mark.parametrize(
    "path", ["my [v1]", "my [v1]/", "my [v1]/*", "my [v1]/**", "my [v1]/**/*.[tj]*", "~/my [v1]", "file://{}/my [v1]"]
)
def test_a_folder_or_pattern_is_read_in_order_without_its_junk(path, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    write("my [v1]/z.txt", "last\n")
    write("my [v1]/sub/m.jsonl.gz", gzip.compress(b'{"text": "middle"}'))
    write("my [v1]/a.txt", "first\n")
    write("my [v1]/_SUCCESS", "")
    for junk in (".DS_Store", "._a.txt", "Thumbs.db", "a.txt~", ".git/x.txt", "__MACOSX/a.txt", "sub/~$m.txt"):
        write(f"my [v1]/{junk}", b"\0\1\2\3")
    assert tokens_of(path.format(tmp_path)) == as_documents("first\n", "middle", "last\n")


def test_a_name_that_exists_is_not_a_pattern():
    write("a1.txt", "other\n")
    assert tokens_of(write("a[1].txt", "literal\n")) == as_documents("literal\n")
    assert tokens_of("a[0-9].txt") == as_documents("other\n")


def test_links_are_followed_but_not_round_a_loop():
    write("elsewhere/b.txt", "linked\n")
    write("data/a.txt", "own\n")
    os.symlink("../elsewhere", "data/link")
    os.symlink(".", "data/loop")
    assert tokens_of("data") == as_documents("own\n", "linked\n")


def test_a_cache_inside_the_corpus_is_not_input():
    write("data/a.txt", TEXT)
    assert tokens_of("data", cache_dir="data") == tokens_of("data", cache_dir="data") == as_documents(TEXT)


BAD_FILES = {
    "empty": ("a.txt", b"", "is empty"),
    "blank": ("a.txt", b"\xef\xbb\xbf \r\n", "is empty"),
    "only blank documents": ("a.jsonl", b'\n{"text": " "}\n', "is empty"),
    "random bytes": ("a.txt", random.Random(0).randbytes(5000), "is binary"),
    "zeros": ("a.txt", bytes(5000), "is binary"),
    "16-bit numbers": ("a.bin", b"".join(bytes([number % 100, 0]) for number in range(999)), "is binary"),
    "16-bit numbers above 0": ("a.bin", b"".join(bytes([1 + number % 99, 0]) for number in range(999)), "is binary"),
    "late NUL": ("a.txt", b"fine\n" * 2000 + b"\0", "line 2001: a NUL byte"),
    "bzip2": ("a.bz2", bz2.compress(b"text"), "is compressed with bzip2"),
    "tar": ("a.tar.gz", tar_of(b"text"), "is a tar archive"),
    "lfs": ("a.txt", b"version https://git-lfs.github.com/spec/v1\nsize 9\n", "is a Git LFS pointer"),
    "truncated gzip": ("a.gz", gzip.compress(TEXT.encode())[:-20], "is a truncated gzip"),
    "wrong gzip checksum": ("a.gz", gzip.compress(TEXT.encode())[:-8] + bytes(8), "is a damaged gzip"),
    "latin-1": ("a.txt", b"fine\r\n" * 70000 + b"caf\xe9 au lait", "line 70001: byte 0xe9 is not valid UTF-8"),
    "half a character": ("a.txt", "fine\n東".encode()[:-1], "line 2: byte 0xe6"),
    "broken line": ("a.jsonl", b'{"text": "a"}\r\n\r\n{"text": "b\r\n', "line 3: not valid JSON"),
    "missing field": ("a.jsonl", b'{"id": 1, "body": "a"}', "line 1: no field 'text'. Fields present: 'id', 'body'"),
    "shard with another field": ("part-00000", b'{"body": "a"}', "line 1: no field 'text'"),
    "null": ("a.jsonl", b'{"text": "a"}\n{"text": null}', "line 2: field 'text' must be a string, not null"),
    "array of strings": ("a.json", b'["a"]', "line 1: expected a JSON object, found a string"),
    "unfinished array": ("a.json", b'[{"text": "a"},\n{"text": "b"}', "line 2: .*ends inside the array"),
    "broken array": ("a.json", b'[{"text": "a"},\n{\n"text" "b"}\n]', "line 3: not valid JSON"),
    "deep": ("a.jsonl", b"[" * 100000, "line 1: can't be parsed"),
    "surrogate": ("a.jsonl", rb'{"text": "\ud83d"}', "line 1: .*half of a Unicode character"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_is_named_with_its_fault_and_nothing_is_cached(case):
    name, content, message = BAD_FILES[case]
    with pytest.raises(InputError, match=f"{re.escape(name)},? (?:{message})"):
        tokens_of(write(name, content))
    assert not [path for path in Path(".cache").rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("absent.txt", "does not exist: .*absent.txt"),
        ("absent/*.txt", "matches no file"),
        ("hidden", "no files in .*hidden"),
        ("dangling", "Can't read .*dangling/a.txt: it does not exist"),
        ("pipe", "is a pipe"),
        ("", "data.path is empty"),
        ("gs://", "must name one bucket"),
        ("s3://me:hunter22@bucket/a.txt", r"a local path or a gs:// URL, not s3://me:\*\*\*@bucket"),
        ("\x1b[31mred\nname", ": .*/red name$"),
    ],
)
def test_a_bad_path_is_refused(path, message):
    write("hidden/.DS_Store", "x")
    os.mkdir("dangling")
    os.symlink("nowhere", "dangling/a.txt")
    os.mkfifo("pipe")
    with pytest.raises(InputError, match=message):
        tokens_of(path)


def test_each_split_needs_a_whole_sequence():
    write("a.txt", "x" * 18 + "\n")
    assert prepare_corpus("a.txt", min_tokens=10).num_tokens == 20
    with pytest.raises(InputError, match=r"a\.txt is too short: it has 20 tokens and needs at least 22"):
        prepare_corpus("a.txt", min_tokens=11)


def test_a_json_line_may_reach_the_limit_but_not_pass_it():
    def file_with_line_of(length):
        return write("a.jsonl", '{"text": "a"}\n{"text": "b"' + " " * (length - 13) + "}\n")

    assert tokens_of(file_with_line_of(json_files.MAX_RECORD_CHARACTERS)) == as_documents("a", "b")
    with pytest.raises(InputError, match="line 2: longer than the limit of 16,777,216"):
        tokens_of(file_with_line_of(json_files.MAX_RECORD_CHARACTERS + 1))


@given(st.lists(st.text("ab \n", max_size=30), max_size=8))
def test_pieces_depend_on_the_text_and_not_on_how_it_arrived(chunks):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "PIECE_CHARACTERS", 8)
        pieces = list(records.cut_at_line_ends(chunks))
        assert pieces == list(records.cut_at_line_ends(["".join(chunks)]))
    assert "".join(pieces) == "".join(chunks)
    assert all(0 < len(piece) <= 8 for piece in pieces)
    assert all(piece.endswith("\n") or "\n" not in piece for piece in pieces[:-1])
