"""The same records in every format that `data.path` takes, token files, and data sets' folders."""

import csv
import gzip
import io
import json
import re
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipelines.data.json_files import json_records
from pipelines.data.prepare import prepare_corpus
from tests.unit.test_data_input import _in_scratch_folder, as_documents, tokens_of, write  # noqa: F401
from tpu_ray.core.errors import InputError

TEXTS = [f'Number {number}, at a café; "quoted".\nA second\tline ' for number in range(300)]
ROWS = [{"id": number, "text": text, "url": f"http://x/{number}"} for number, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(row) + "\n" for row in ROWS)


def delimited(delimiter=",", header=("id", "text", "url")):
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([header, *(row.values() for row in ROWS)])
    return file.getvalue()


def by_pyarrow(save, rows=ROWS, **options):
    file = io.BytesIO()
    save(pyarrow.Table.from_pylist(rows), file, **options)
    return file.getvalue()


def arrow_stream(table, file):
    with pyarrow.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table, 7)


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


PARQUET = by_pyarrow(pyarrow.parquet.write_table, row_group_size=70)
SAME_RECORDS = {
    "array.json": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2),
    "objects.json": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "array.txt": json.dumps(ROWS),
    "a.jsonl.zst": zstd(JSONL[:999].encode()) + zstd(JSONL[999:].encode()),
    "a.csv": delimited(),
    "a.csv.gz": gzip.compress(delimited().encode()),
    "excel.csv": delimited(";", ("Id", " Text", "URL")).encode("utf-8-sig"),
    "titled.csv": "sep=;\r\nExport of texts, 2024;;\r\n;;\r\n" + delimited(";") + ";;\r\n",
    "joined.csv": delimited().replace("\r\n150,", "\r\nid,text,url\r\n150,"),
    "a.tsv": delimited("\t"),
    "unicode text.txt": delimited("\t").encode("utf-16"),
    "a.parquet": PARQUET,
    "part-00000": PARQUET,
    "stream.arrow": by_pyarrow(arrow_stream),
    "a.feather": by_pyarrow(pyarrow.feather.write_feather, chunksize=70),
}


@pytest.mark.parametrize("name", SAME_RECORDS)
def test_every_format_gives_the_same_tokens(name):
    assert tokens_of(write(name, SAME_RECORDS[name])) == as_documents(*TEXTS)


def test_a_legacy_encoding_is_read_once_it_is_named():
    write("a.csv", delimited().encode("windows-1252"))
    with pytest.raises(InputError, match=r"line 2: byte 0xe9 .*data\.encoding=windows-1252"):
        tokens_of("a.csv")
    assert tokens_of("a.csv", encoding="windows-1252") == as_documents(*TEXTS)


def test_a_space_after_a_comma_is_part_of_the_cell_unless_the_header_has_them_too():
    assert tokens_of(write("a.csv", "id,text\n1, a\n")) == as_documents(" a")
    assert tokens_of(write("a.csv", 'id, text\n1, "a, b"\n')) == as_documents("a, b")


def test_a_tsv_file_that_quotes_nothing_keeps_its_quotes():
    texts = ['"Hello," she said', 'a "b', '"all of it"']
    assert tokens_of(write("a.tsv", "id\ttext\n" + "".join(f"1\t{own}\n" for own in texts))) == as_documents(*texts)


def test_the_report_names_files_field_blanks_and_the_first_tokens():
    rows = [{"text": None, "messages": "x"}, {"text": "one \x1b[31m\ntwo", "messages": "y"}]
    report = prepare_corpus(write("a.parquet", by_pyarrow(pyarrow.parquet.write_table, rows)), min_tokens=1).report
    assert re.fullmatch(r"Data: a.parquet in /.*/, read as Parquet, field text, and not messages", report[0])
    assert report[1:] == (
        "  Skipped: 1 blank record(s)",
        "  14 tokens, of which 5% are held out",
        r"  The loss counts the 14 of 14 tokens in [[ ]]: [[one \u001b[31m\ntwo\u0000]]",
    )


@given(
    st.lists(st.dictionaries(st.text(max_size=3), st.text(max_size=9) | st.integers() | st.none(), max_size=3)),
    st.sampled_from([None, 1]),
    st.integers(1, 9),
)
def test_an_array_is_parsed_whatever_its_chunks(records, indent, length):
    text = json.dumps(records, indent=indent)
    chunks = (text[start : start + length] for start in range(0, len(text), length))
    assert [record for _, record in json_records(chunks, "a")] == records


IDS = np.random.default_rng(0).zipf(1.2, 3000).clip(0, 50256)


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "dtype"),
    [
        ("a.bin", IDS.astype("<u2").tobytes(), "uint16"),
        ("train", IDS.astype("<i4").tobytes(), "int32"),
        ("a.bin.zst", zstd(IDS.astype("<u2").tobytes()), "uint16"),
        ("a.npy", npy(IDS), None),
        ("rows.npy", npy(IDS.astype(">u2").reshape(30, 100)), None),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_token_files_are_taken_as_they_are(name, content, dtype):
    corpus = prepare_corpus(write(name, content), min_tokens=8, token_dtype=dtype)
    assert (corpus.vocab_size, corpus.is_tokenized_elsewhere) == (50257, True)
    assert np.fromfile(corpus.location, "<u2").tolist() == IDS.tolist()


WORDS = np.random.default_rng(0).choice([262, 286, 13, 11, 290, 5128, 20026, 64, 82], 3000).astype("<u2").tobytes()
REFUSED = {
    "tokens.bin": (WORDS, {}, "data.token_dtype"),
    "tokens.dat": (WORDS, {}, "data.token_dtype"),
    "wide.bin": (WORDS, {"token_dtype": "int32"}, "no token id. Is data.token_dtype really int32"),
    "narrow.bin": (np.frombuffer(WORDS, "<u2").astype("<i4").tobytes(), {"token_dtype": "uint16"}, "need .*=int32"),
    "long.bin": (np.frombuffer(WORDS, "<u2").astype("<i8").tobytes(), {"token_dtype": "int32"}, "need .*=int64"),
    "typed.csv": ("id,type,body\n1,image,a\n2,text,b\n", {}, "Fields present: 'id', 'type', 'body'"),
    "broken.csv": ("id,text,label\n1,a line\nanother,good\n", {}, "line 2: it has 2 cells, and the header has 3"),
    "inches.tsv": ('id\ttext\n1\t"Long it is\n2\tsome 9"\n', {}, "line 2: this may be one quoted cell"),
    "odd.bin": (WORDS + b"x", {"token_dtype": "uint16"}, "truncated"),
    "text.txt": ("words", {"token_dtype": "uint16"}, "is for raw token files"),
    "cut.npy": (npy(IDS)[:-8], {}, "truncated"),
    "floats.npy": (npy(IDS / 2), {}, "holds float64"),
    "padded.npy": (npy(np.array([5, -100])), {}, "token 2 is -100"),
    "other.csv": ("id;body\n1;a\n", {}, "no field 'text'. Fields present: 'id', 'body'"),
    "headless.csv": ("1,a\n2,b\n", {}, "no field 'text'"),
    "twice.csv": ("text,text\na,b\n", {}, "two columns called 'text'"),
    "unquoted.csv": ("id,text\n1,a\n2,b, c\n", {}, "line 3: it has 3 cells, and the header has 2"),
    "unclosed.csv": ('id,text\n1,a\n2,"b\n3,c\n', {}, "line 3: unexpected end of data"),
    "other.parquet": (PARQUET, {"text_field": "body"}, "no field 'body'. Fields present: 'id', 'text', 'url'"),
    "numbers.parquet": (PARQUET, {"text_field": "id"}, "row 1: field 'id' must be a string"),
    "cut.parquet": (PARQUET[:-9], {}, "is damaged"),
    "lfs.parquet": ("version https://git-lfs.github.com/spec/v1\n", {}, "Git LFS pointer"),
    "cut.jsonl.zst": (zstd(JSONL.encode())[:-9], {}, "truncated zstd"),
    "pairs.jsonl": ('{"prompt": "a", "completion": "b"}', {}, "holds prompts and completions, .*workload=finetune"),
    "roles.jsonl": ('{"messages": [{"role": "human", "content": "a"}]}', {}, "line 1: message 1 has the role 'human'"),
    "key.jsonl": (JSONL, {"encoding": "klingon"}, "data.encoding"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_would_be_misread_is_refused_with_its_cause(name):
    content, options, cause = REFUSED[name]
    with pytest.raises(InputError, match=cause):
        tokens_of(write(name, content), **options)


def card(configs):
    return f"---\nconfigs: {json.dumps(configs)}\n---\n# A data set\n"


PARTS = [{"split": "train", "path": "b/one*"}, {"split": "test", "path": "b/two*"}]
FOLDERS = {
    "flat": (["train.jsonl"], ["test.jsonl"], {"README.md": "About"}),
    "shards": (
        ["data/train-00000-of-00002.jsonl", "data/train-00001-of-00002.jsonl"],
        ["data/validation-00000-of-00001.jsonl"],
        {"data/test-00000-of-00001.jsonl": JSONL, "data/unsupervised.jsonl": JSONL, "README.md": "About"},
    ),
    "saved to disk": (
        ["train/data-0.jsonl"],
        ["test/data-0.jsonl"],
        {"train/state.json": "{}", "dataset_dict.json": ""},
    ),
    "no split for training": (["contest.jsonl", "latest.jsonl"], ["test.jsonl"], {"LICENSE": "Terms"}),
    "no split at all": (["a.jsonl", "b-train.jsonl"], [], {"README.md": "About"}),
    "as people name them": (["chats train.jsonl"], ["testset (1).jsonl"], {"README.md": "About"}),
    "a word among many": (["a.jsonl", "b.jsonl", "c.jsonl", "training-manual.jsonl"], ["dev.jsonl"], {"README.md": ""}),
    "a split with a name of its own": (
        ["b/one.jsonl"],
        ["b/two.jsonl"],
        {
            "README.md": card([{"config_name": "default", "data_files": [PARTS[0] | {"split": "sft"}, PARTS[1]]}]),
            "raw/train.jsonl": JSONL,
        },
    ),
    "by its card": (
        ["b/one.jsonl"],
        ["b/two.jsonl"],
        {
            "README.md": card(
                [{"config_name": "a", "data_files": "a/*"}, {"config_name": "b", "default": True, "data_files": PARTS}]
            ),
            "a/train.jsonl": JSONL,
            "load.py": "import datasets",
        },
    ),
}


@pytest.mark.parametrize("layout", FOLDERS)
def test_a_data_sets_folder_is_split_as_the_hub_splits_it(layout):
    train, held_out, others = FOLDERS[layout]
    for name, content in ({name: json.dumps({"text": name}) for name in train + held_out} | others).items():
        write(f"set/{name}", content)
    corpus = prepare_corpus("set", min_tokens=4)
    assert Path(corpus.location).read_bytes() == as_documents(*train, *held_out)
    if held_out:
        border = len(as_documents(*train))
        assert (corpus.spans("train"), corpus.spans("eval")) == ([range(border)], [range(border, corpus.num_tokens)])
    assert (corpus.identity == corpus.digest) == (not held_out), "a resume must not take it for one split"
    [left_out] = [line for line in corpus.report if line.startswith("  Left out: ")]
    assert sorted(left_out.removeprefix("  Left out: ").split(", ")) == sorted(others)


def test_a_data_set_of_several_parts_with_no_default_is_refused():
    write("set/README.md", card([{"config_name": name, "data_files": f"{name}/*"} for name in ("en", "de")]))
    for name in ("en", "de"):
        write(f"set/{name}/train.jsonl", JSONL)
    with pytest.raises(InputError, match="several parts, and no default: en, de"):
        tokens_of("set")


def test_a_folder_of_books_or_code_is_read_whole_as_the_first_release_read_it():
    names = ["README.md", "a.txt", "night train.txt", "test_a.py", "train.py"]
    for name in names:
        write(f"books/{name}", f"{name}\n")
    assert tokens_of("books") == tokens_of("books", format="legacy") == as_documents(*(f"{own}\n" for own in names))


def test_all_of_an_eval_folder_is_held_out_whatever_its_files_are_called():
    for name in ("train", "held/code_eval", "held/law"):
        write(f"{name}.jsonl", json.dumps({"text": name}))
    assert sorted(tokens_of("train.jsonl", eval_path="held").split(b"\0")) == [
        b"",
        b"held/code_eval",
        b"held/law",
        b"train",
    ]


def test_eval_path_is_held_out_even_if_it_lies_among_the_data():
    for name in "ab":
        write(f"set/{name}.txt", name * 9 + "\n")
    corpus = prepare_corpus("set", eval_path="set/a.txt", min_tokens=4)
    assert (Path(corpus.location).read_bytes(), corpus.eval_tokens) == (
        as_documents("b" * 9 + "\n", "a" * 9 + "\n"),
        11,
    )
    with pytest.raises(InputError, match=r"data\.eval_path does not exist"):
        prepare_corpus("set", eval_path="none", min_tokens=4)
    with pytest.raises(InputError, match=r"data\.eval_path has 11 tokens"):
        prepare_corpus("set", eval_path="set/a.txt", min_tokens=12)
