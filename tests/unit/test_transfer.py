"""Files on their way between the driver and a host."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpu_ray.core import transfer
from tpu_ray.core.files import replacing


def on_one_host(function, *args):
    return [function(*args)]


def contents(folder):
    return {file.name: file.path.read_bytes() for file in transfer.files_below(folder)}


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(transfer, "CHUNK_BYTES", 4)
    (tmp_path / "source").mkdir()
    for name in ("first.py", "second.py"):
        (tmp_path / "source" / name).write_text(name)
    return transfer.files_below(tmp_path / "source")


@given(st.lists(st.binary(max_size=20), max_size=6), st.integers(1, 25))
def test_any_files_go_there_and_back_in_chunks_of_bounded_size(tmp_path_factory, files, chunk_bytes):
    root = tmp_path_factory.mktemp("transfer")
    wanted = {f"sub {number % 2}/{number}": data for number, data in enumerate(files)}
    for name, data in wanted.items():
        (root / "driver" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "driver" / name).write_bytes(data)

    def read_on_host(function, chunk):
        parts = function(chunk)
        assert sum(len(part.data) for part in parts) <= chunk_bytes
        return parts

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transfer, "CHUNK_BYTES", chunk_bytes)
        transfer.upload("It", transfer.files_below(root / "driver"), str(root / "host"), on_one_host)
        transfer.download(transfer.files_below(root / "host"), root / "back", read_on_host)
    assert contents(root / "back") == wanted


def test_a_copy_keeps_its_time_and_stays_executable(tmp_path, source):
    source[0].path.chmod(0o700)
    os.utime(source[0].path, (1000, 1000))
    transfer.upload("It", transfer.files_below(tmp_path / "source"), str(tmp_path / "host"), on_one_host)
    first, second = transfer.files_below(tmp_path / "host")
    assert (first.is_executable, first.mtime_ns, second.is_executable) == (True, 1000 * 10**9, False)


def test_a_folder_that_was_half_copied_is_copied_again(tmp_path, source):
    def cut_short(done, total):
        raise ConnectionError

    with pytest.raises(ConnectionError):
        transfer.upload("It", source, str(tmp_path / "host"), on_one_host, cut_short)
    assert not (tmp_path / "host").exists()
    transfer.upload("It", source, str(tmp_path / "host"), on_one_host)
    assert contents(tmp_path / "host") == {"first.py": b"first.py", "second.py": b"second.py"}


def test_a_host_keeps_what_was_written_to_its_copy_when_a_new_host_gets_one(tmp_path, source):
    def on_hosts(count):
        return lambda function, copy, *args: [function(f"{copy}{rank}", *args) for rank in range(count)]

    transfer.upload("It", source, str(tmp_path / "host"), on_hosts(1))
    (tmp_path / "host0/first.py").write_text("changed")
    transfer.upload("It", source, str(tmp_path / "host"), on_hosts(2))
    assert [contents(tmp_path / f"host{rank}")["first.py"] for rank in range(2)] == [b"changed", b"first.py"]


def test_a_file_that_shrinks_meanwhile_is_an_error_and_the_earlier_folder_stays(tmp_path, source):
    transfer.download(source, tmp_path / "model", lambda read, chunk: read(chunk))
    source[1].path.write_text("")
    with pytest.raises(OSError, match=r"second\.py shrank"), replacing(tmp_path / "model") as draft:
        transfer.download(source, draft, lambda read, chunk: read(chunk))
    assert contents(tmp_path / "model")["second.py"] == b"second.py"
    assert sorted(os.listdir(tmp_path)) == ["model", "source"]
