"""However a log is packed, wrapped or padded, the answer is the same."""

import csv
import gzip
import io
import json
import lzma
import subprocess
import sys
import tarfile
import textwrap
import zipfile

import pytest
import yaml
from hypothesis import assume, example, given
from hypothesis import strategies as st

from tests.unit.explain_cases import ERRORS, EVERY_ERROR, NOISE, prefixed, traceback
from tpu_ray.core.errors import Cause, Severity
from tpu_ray.diagnosis.explain import explain
from tpu_ray.diagnosis.logs.phrases import Phrase, PhraseIndex
from tpu_ray.diagnosis.logs.windows import CHUNK_BYTES
from tpu_ray.diagnosis.signatures import recognise

BUSY = ERRORS[Cause.DEVICE_BUSY][-1]
PREFIXES = ["", "[host 2] ", "\x1b[36m(Actor pid=1, ip=10.0.0.2)\x1b[0m ", "[rank3]: ", "2026-01-02T03:04:05.678Z "]
PREFIXES += ["[pod/w-2/main] 2026-01-02T03:04:05.678Z ", "2026-01-02T03:04:05.678+01:00 stderr F "]


def entries(text, pod="w-2"):
    """As Cloud Logging has them."""
    times = (f"2026-01-02T03:{at // 60:02}:{at % 60:02}.5Z" for at in range(3600))
    fields = {"insertId": "a", "resource": {"labels": {"pod_name": pod}}}
    return [{**fields, "textPayload": line, "timestamp": next(times)} for line in text.splitlines()]


def as_csv(text):
    rows = [(own["timestamp"], "w-2", own["textPayload"]) for own in entries(text)]
    csv.writer(table := io.StringIO()).writerows([("timestamp", "resource.labels.pod_name", "textPayload"), *rows])
    return table.getvalue().encode()


def as_zip(files):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return packed.getvalue()


def as_tar(files):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as archive:
        for name, data in files.items():
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


PACKINGS = {
    "utf-8": str.encode,
    "utf-8 with a mark": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "two gzips": lambda text: gzip.compress(text[:20].encode()) + gzip.compress(text[20:].encode()),
    "invalid bytes": lambda text: b"\xc3\x28\x80\n" + text.encode() + b"\xe2\x82",
    "json": lambda text: json.dumps({"textPayload": "start\n" + text}).encode(),
    "xz": lambda text: lzma.compress(text.encode()),
    "zip": lambda text: as_zip({"logs/job.log.gz": gzip.compress(text.encode())}),
    "tar": lambda text: as_tar({"job.log": text.encode()}),
    "cloud json": lambda text: json.dumps(entries(text), indent=2).encode(),
    "cloud json lines": lambda text: "\n".join(map(json.dumps, entries(text))).encode(),
    "cloud yaml": lambda text: yaml.dump_all(entries(text)[::-1], explicit_start=True).encode(),
    "cloud csv": as_csv,
}


class Pipe:
    """Can't seek, and gives no more than one piece a read."""

    def __init__(self, pieces):
        self._pieces = iter(pieces)
        self._rest = b""

    def read(self, size):
        data = self._rest or next(self._pieces, b"")
        self._rest = data[size:]
        return data[:size]


def first_cause(data):
    return explain(io.BytesIO(data))[0].cause


@pytest.mark.parametrize("packing", PACKINGS)
@given(st.sampled_from(EVERY_ERROR), st.sampled_from(PREFIXES), st.lists(st.sampled_from(NOISE), max_size=3))
@example((Cause.USER_ERROR, "ValueError: no such column"), PREFIXES[2], [])
def test_packing_and_prefixes_change_nothing(packing, error, prefix, noise):
    cause, text = error
    assert first_cause(PACKINGS[packing](prefixed(prefix, "\n".join([*noise, text, *noise, ""])))) is cause


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_traceback_keeps_its_shape(packing):
    text = traceback("TypeError: can only concatenate str", source=f'raise ValueError("{BUSY}" + x)')
    [found] = explain(io.BytesIO(PACKINGS[packing](text)))
    assert (found.cause, "line 7" in found.evidence) == (Cause.USER_ERROR, True)


def test_an_export_is_put_in_order_and_split_by_pod_even_if_it_is_cut_off():
    ours, theirs = entries(traceback("KeyError: 1"), "w-2"), entries(traceback(ERRORS[Cause.PEER_FAILED][0]), "w-0")
    newest_first = [entry for pair in zip(theirs, ours, strict=True) for entry in pair][::-1]
    first, second = explain(io.BytesIO(json.dumps([*newest_first, *entries("cut")], indent=1).encode()[:-30]))
    assert (first.cause, second.cause) == (Cause.USER_ERROR, Cause.PEER_FAILED)
    assert first.evidence.splitlines() == [
        '[pod/w-2] File "train.py", line 7, in main',
        "[pod/w-2]   step()",
        "[pod/w-2] KeyError: 1",
    ]


def test_lines_that_are_no_json_may_follow_some_that_are():
    assert first_cause(f'{{"step": 1}}\n[host 1] {BUSY}\n{{"step": 2'.encode()) is Cause.DEVICE_BUSY


def test_the_files_of_several_hosts_are_read_together(tmp_path):
    crash = "Fatal Python error: Segmentation fault\n"
    files = {f"pod-w-{rank}.log": f"{ERRORS[Cause.PEER_FAILED][0]}\n{crash}".encode() for rank in (0, 1, 3)}
    files["pod-w-2.log"] = crash.encode()
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    for logs in ([tmp_path], sorted(tmp_path.iterdir()), [io.BytesIO(as_zip(files))], [io.BytesIO(as_tar(files))]):
        assert [(found.cause, found.hosts) for found in explain(*logs)] == [("host_crashed", [2]), ("peer_failed", [])]


def test_a_damaged_archive_is_never_taken_for_a_log_without_errors():
    *_, warning = explain(io.BytesIO(as_zip({"a.log": BUSY})[:-30]))
    assert (warning.severity, "damaged" in warning.summary) == (Severity.WARNING, True)


@given(st.sampled_from(EVERY_ERROR), st.sampled_from(PREFIXES), st.integers(50, 120), st.booleans())
def test_wrapping_changes_nothing(error, prefix, width, at_spaces):
    cause, text = error
    lines = textwrap.wrap(text, width) if at_spaces else [text[at : at + width] for at in range(0, len(text), width)]
    assert first_cause(prefixed(prefix, "\n".join(lines)).encode()) is cause


@given(
    st.binary(max_size=300),
    st.sampled_from([b"", b"\x1f\x8b", b"\x1f\x8b\x08\0", b"\xff\xfe", b"PK\3\4", b'[{"', b"textPayload\n"]),
)
def test_any_bytes_get_an_answer(data, start):
    assert explain(io.BytesIO(start + data))[0].fix


@given(st.text(max_size=200))
def test_no_text_before_a_cause_hides_it(text):
    assume(recognise(text) is None)  # Hypothesis also draws strings from our source, and some of those are causes.
    assert recognise(f"{text}\n\n{BUSY}").cause is Cause.DEVICE_BUSY


@given(st.text("abc", min_size=1, max_size=30), st.text("abc", max_size=20), st.text("abc", max_size=20))
def test_the_index_agrees_with_a_plain_search(literal, before, after):
    phrase = Phrase(literal)
    for text in (before + literal + after, before + literal[:-1] + after):
        assert (phrase in PhraseIndex([phrase]).candidates(text.encode())) == (literal in text)


@pytest.mark.slow
@pytest.mark.parametrize("filler", [b"step 1 " * 20 + b"\n", b"x"], ids=["lines", "one line"])
def test_an_error_is_found_across_a_chunk_boundary(filler):
    for overhang in range(0, len(BUSY), 15):
        padding = (filler * (CHUNK_BYTES // len(filler) + 1))[: CHUNK_BYTES - overhang]
        assert first_cause(padding + BUSY.encode() + padding) is Cause.DEVICE_BUSY


@pytest.mark.slow
def test_quoted_source_stays_source_across_a_chunk_boundary():
    text = traceback("NameError: log", source=f"log('{BUSY}')").encode()
    for overhang in range(0, len(text), 20):
        padding = (b"step " * 20 + b"\n") * (CHUNK_BYTES // 100)
        found = explain(io.BytesIO(padding[: CHUNK_BYTES - overhang - 1] + b"\n" + text + padding))
        assert [finding.cause for finding in found] == [Cause.USER_ERROR]


@pytest.mark.parametrize("packing", ["gzip", "utf-16"])
def test_a_pipe_may_give_one_byte_at_a_time(packing):
    assert explain(Pipe(bytes([byte]) for byte in PACKINGS[packing](BUSY)))[0].cause is Cause.DEVICE_BUSY


def test_a_cut_off_gzip_is_read_as_far_as_it_goes_and_says_so():
    packed = gzip.compress("\n".join([BUSY, *NOISE]).encode())
    found, warning = explain(io.BytesIO(packed[:-40]))
    assert found.cause is Cause.DEVICE_BUSY
    assert (warning.severity, "damaged" in warning.summary) == (Severity.WARNING, True)


MEASURE = """
import sys, psutil
from tpu_ray.diagnosis.explain import explain

class Watched:
    peak_bytes = 0

    def read(self, size):
        self.peak_bytes = max(self.peak_bytes, psutil.Process().memory_info().rss)
        return sys.stdin.buffer.read(size)

stream = Watched()
print(explain(stream)[0].cause, stream.peak_bytes)
"""


@pytest.mark.slow
def test_100_mb_on_one_line_unpacks_and_is_read_in_bounded_memory():
    log = gzip.compress(b"step 12 loss 2.3125 " * 50_000) * 100 + gzip.compress(BUSY.encode())
    done = subprocess.run([sys.executable, "-c", MEASURE], input=log, capture_output=True, check=True)
    cause, peak_bytes = done.stdout.decode().split()
    assert cause == Cause.DEVICE_BUSY
    assert int(peak_bytes) < 70_000_000
