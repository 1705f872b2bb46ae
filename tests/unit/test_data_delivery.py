"""Getting a corpus to hosts, from a local disk and from Cloud Storage. Each host is a process of its own."""

import gzip
import os
import pickle
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import cloudpickle
import pytest

from pipelines.data import delivery
from pipelines.data.corpus import Corpus
from pipelines.data.delivery import check_deliverable, deliver
from pipelines.data.prepare import prepare_corpus
from tests.standins.gcs import fake_gcs
from tests.standins.gcs_buckets import Refusal
from tpu_ray import Rows
from tpu_ray.core import transfer
from tpu_ray.core.errors import InputError

pytestmark = pytest.mark.slow

TEXT = "".join(f"line {number}\n" for number in range(3000)).encode()
ROWS = Rows(0, 1, "train", 8, (1, 5, 6))
SERVE_CALLS = """
import pickle, sys
while sys.stdin.buffer.peek():
    function, args = pickle.load(sys.stdin.buffer)
    pickle.dump(function(*args), sys.stdout.buffer)
    sys.stdout.flush()
"""


class Hosts:
    """Two processes, each with its own working and temporary folder."""

    def __init__(self, root):
        self.folders = [root / f"host{rank}" for rank in range(2)]
        self.chunks = []
        self.processes = []

    def restart(self):
        self.stop()
        for folder in self.folders:
            folder.mkdir(exist_ok=True)
            env = {**os.environ, "TMPDIR": str(folder), "PYTHONPATH": str(Path(__file__).parents[2])}
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            self.processes.append(subprocess.Popen([sys.executable, "-c", SERVE_CALLS], cwd=folder, env=env, **pipes))

    def stop(self):
        while self.processes:
            self.processes.pop().communicate(timeout=60)

    def run(self, function, *args):
        if not self.processes:
            self.restart()
        self.chunks += [
            len(part.data) for arg in args if isinstance(arg, list) for part in arg if hasattr(part, "data")
        ]
        for process in self.processes:
            cloudpickle.dump((function, args), process.stdin)
            process.stdin.flush()
        return [pickle.load(process.stdout) for process in self.processes]

    def windows(self, corpus):
        return [windows.tolist() for windows in self.run(Corpus.windows, corpus, ROWS, 16)]


@pytest.fixture
def hosts(tmp_path):
    hosts = Hosts(tmp_path)
    yield hosts
    hosts.stop()


@pytest.fixture(autouse=True)
def corpus(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "a.txt").write_bytes(TEXT)
    return prepare_corpus(tmp_path / "a.txt", min_tokens=16)


@pytest.fixture
def expected(corpus):
    return [corpus.windows(ROWS, 16).tolist()] * 2


@pytest.fixture
def unshared(corpus, tmp_path, monkeypatch):
    """A relative path stands for a disk of the driver's own: each host finds another file under that name, or none."""
    monkeypatch.chdir(tmp_path)
    return replace(corpus, location=shutil.copy(corpus.location, "driver.tokens"))


@pytest.fixture
def gcs():
    with fake_gcs() as gcs:
        yield gcs


def test_a_shared_mount_is_used_in_place_whatever_its_size(corpus, hosts, expected, monkeypatch):
    monkeypatch.setattr(delivery, "MAX_SHIPPED_BYTES", 10)
    assert hosts.windows(deliver(corpus, hosts.run)) == expected
    assert hosts.chunks == []


def test_shipped_copies_arrive_in_chunks_and_outlast_a_restart(corpus, hosts, expected, monkeypatch):
    monkeypatch.setattr(transfer, "CHUNK_BYTES", 10000)
    progress = []
    delivered = deliver(corpus, hosts.run, lambda *call: progress.append(call), ship=True)
    assert progress == [(done, corpus.num_bytes) for done in (10000, 20000, corpus.num_bytes)]
    os.remove(corpus.location)
    hosts.restart()
    assert deliver(delivered, hosts.run, ship=True) == delivered
    assert hosts.windows(delivered) == expected
    assert hosts.chunks == [10000, 10000, corpus.num_bytes - 20000]


def test_a_new_host_gets_its_copy(unshared, hosts, expected):
    delivered = deliver(unshared, hosts.run)
    hosts.stop()
    shutil.rmtree(hosts.folders[1])
    assert hosts.windows(deliver(delivered, hosts.run)) == expected


def test_another_file_of_the_same_name_and_size_is_not_used(unshared, hosts, expected):
    hosts.restart()
    shutil.copy(unshared.location, hosts.folders[0])
    (hosts.folders[1] / unshared.location).write_bytes(bytes(unshared.num_bytes))
    assert hosts.windows(deliver(unshared, hosts.run)) == expected


def test_past_the_limit_nothing_is_shipped_and_the_fix_is_named(unshared, hosts, monkeypatch):
    monkeypatch.setattr(delivery, "MAX_SHIPPED_BYTES", 1024)
    check_deliverable(unshared)
    with pytest.raises(InputError, match=r"at most 1\.00 KiB .*data\.cache_dir"):
        check_deliverable(unshared, ship=True)
    with pytest.raises(InputError, match=r"at most 1\.00 KiB .*hosts 0-1: it does not exist.*data\.cache_dir"):
        deliver(unshared, hosts.run)
    assert hosts.chunks == []


def test_a_host_without_room_is_found_before_shipping(corpus, hosts, monkeypatch):
    monkeypatch.setattr(delivery, "MAX_SHIPPED_BYTES", 2**60)
    with pytest.raises(InputError, match=r"can't be shipped to hosts 0-1: it needs 1048576\.00 TiB, and .* free"):
        deliver(replace(corpus, num_tokens=2**60), hosts.run, ship=True)


def test_a_damaged_copy_is_not_kept(corpus, hosts):
    Path(corpus.location).write_bytes(bytes(corpus.num_bytes))
    with pytest.raises(InputError, match="the copy on hosts 0-1 does not match its hash"):
        deliver(corpus, hosts.run, ship=True)
    assert [list(folder.iterdir()) for folder in hosts.folders] == [[], []]


def test_hosts_read_only_their_rows_from_a_bucket(gcs, hosts, expected):
    gcs.put("bucket/my data/a.txt.gz", gzip.compress(TEXT.decode().replace("\n", "\r\n").encode("utf-16")))
    delivered = deliver(prepare_corpus("gs://bucket/my data/a.txt.gz", min_tokens=16), hosts.run, ship=True)
    assert delivered.location.startswith("gs://bucket/my data/.tpu-ray/")
    gcs.requests.clear()
    assert hosts.windows(delivered) == expected
    assert gcs.bytes_sent(delivered.location.removeprefix("gs://")) == 2 * len(ROWS) * 16
    assert hosts.chunks == []


@pytest.mark.parametrize("path", ["bucket", "bucket/d", "bucket/d/", "bucket/d/*", "bucket/d/**", "bucket/*/**/*.txt"])
def test_a_bucket_gives_the_same_tokens_as_a_disk_and_is_prepared_once(gcs, path, tmp_path):
    files = {"d/a [1].txt": TEXT, "d/sub/b#2?.txt": b"second\n", "d/.DS_Store": b"\0\0\0", "d/._a.txt": b"\0\0\0"}
    (tmp_path / "d/sub").mkdir(parents=True)
    for name, content in files.items():
        gcs.put(f"bucket/{name}", content)
        (tmp_path / name).write_bytes(content)
    gcs.put("bucket/d/", b"")
    first = prepare_corpus(f"gs://{path}", min_tokens=16)
    assert first.digest == prepare_corpus(tmp_path / "d", min_tokens=16).digest
    gcs.requests.clear()
    assert prepare_corpus(f"gs://{path}", min_tokens=16) == first
    assert [request.name[-5:] for request in gcs.requests if request.byte_range] == [".json"]


def test_a_changed_object_or_a_damaged_token_file_is_noticed(gcs, corpus):
    gcs.put("bucket/a[1].txt", TEXT.upper())
    assert prepare_corpus("gs://bucket/a[1].txt", min_tokens=16).digest != corpus.digest
    gcs.put("bucket/a[1].txt", TEXT)
    name = prepare_corpus("gs://bucket/a[1].txt", min_tokens=16).location.removeprefix("gs://")
    gcs.put(name, bytes(corpus.num_bytes))
    assert prepare_corpus("gs://bucket/a[1].txt", min_tokens=16).digest == corpus.digest
    assert gcs.objects[name] == TEXT + b"\0"


def test_a_read_only_bucket_is_cached_locally_and_says_so(gcs, corpus, caplog):
    gcs.put("bucket/a.txt", TEXT)
    gcs.read_only.add("bucket")
    assert prepare_corpus("gs://bucket/a.txt", min_tokens=16) == corpus
    assert "Can't write to gs://bucket/.tpu-ray" in caplog.text
    with pytest.raises(InputError, match=r"Can't write the token file to gs://bucket/c: .*denied.*data\.cache_dir"):
        prepare_corpus("gs://bucket/a.txt", min_tokens=16, cache_dir="gs://bucket/c")


def test_local_data_can_be_cached_in_a_bucket(gcs, tmp_path, expected):
    corpus = prepare_corpus(tmp_path / "a.txt", min_tokens=16, cache_dir="gs://bucket/cache/")
    assert corpus.location.startswith("gs://bucket/cache/")
    assert corpus.windows(ROWS, 16).tolist() == expected[0]
    assert sorted(Path(name).suffix for name in gcs.objects) == [".json", ".tokens"]


def test_missing_credentials_give_one_message(gcs, caplog):
    def refuse(*request):
        raise Refusal(401, "Anonymous caller does not have storage.objects.get access.")

    gcs.answer = refuse
    with pytest.raises(InputError, match=r"Can't read gs://bucket/a\.txt: no valid Google credentials; run `gcloud"):
        prepare_corpus("gs://bucket/a.txt", min_tokens=16)
    assert "Traceback" not in caplog.text


def test_a_host_that_cannot_read_the_bucket_is_named(gcs, hosts, tmp_path):
    corpus = prepare_corpus(tmp_path / "a.txt", min_tokens=16, cache_dir="gs://bucket")
    hosts.restart()
    (hosts.folders[1] / "gcsfs.py").write_text("raise ImportError")
    with pytest.raises(InputError, match=r'on host 1: Reading gs:// needs the gcs extra: pip install "\.\[gcs\]"'):
        deliver(corpus, hosts.run)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("gs://bucket/absent.txt", "does not exist: gs://bucket/absent.txt"),
        ("gs://bucket/a", "does not exist"),
        ("gs://no-such-bucket/a.jsonl", "does not exist"),
        ("gs://bucket/*.txt", "matches no file"),
        ("gs://bucket/empty", "is empty"),
        ("gs://bucket/a.jsonl", "gs://bucket/a.jsonl, line 2: not valid JSON"),
    ],
)
def test_bad_input_in_a_bucket_is_refused(gcs, path, message):
    gcs.put("bucket/a.jsonl", b'{"text": "a"}\n{oops\n')
    gcs.put("bucket/empty", b"")
    with pytest.raises(InputError, match=message):
        prepare_corpus(path, min_tokens=1)
    assert sorted(gcs.objects) == ["bucket/a.jsonl", "bucket/empty"]
