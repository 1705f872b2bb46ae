"""Each kind of bucket, through the branches of gcsfs that the real service gets."""

import logging

import pytest

from pipelines.data.prepare import prepare_corpus
from tests.standins.gcs import fake_gcs
from tpu_ray.checkpoint import writer
from tpu_ray.checkpoint.store import CheckpointStore
from tpu_ray.core import InputError, files
from tpu_ray.diagnosis.storage import diagnose_storage

pytestmark = pytest.mark.slow

TEXT = b"Some words to train on.\n" * 100
each_kind = pytest.mark.parametrize("bucket", ["bucket", "hierarchical", "zonal"])


@pytest.fixture
def gcs():
    with fake_gcs() as gcs:
        yield gcs


def methods(gcs):
    return [request.method for request in gcs.requests]


@each_kind
def test_each_way_to_write_leaves_one_finished_file(gcs, bucket, tmp_path, caplog):
    content = bytes(range(251)) * 40_000  # More than one part of an upload.
    (tmp_path / "local").write_bytes(content)
    files.write_file(f"gs://{bucket}/d/written", content)
    files.write_file(f"gs://{bucket}/d/claimed", content, exclusive=True)
    files.copy_file(tmp_path / "local", f"gs://{bucket}/d/copied")
    with files.writing(f"gs://{bucket}/d/streamed") as stream:
        stream.write(content)
    with pytest.raises(FileExistsError):
        files.write_file(f"gs://{bucket}/d/claimed", b"second", exclusive=True)

    sizes = dict.fromkeys(["written", "claimed", "copied", "streamed"], len(content))
    assert (files.Folder(f"gs://{bucket}").sizes("d"), gcs.unfinalized) == (sizes, set())
    assert set(gcs.objects.values()) == {content}
    assert files.read_ranges(f"gs://{bucket}/d/copied", [0, 9_000_000], 9) == [content[:9], content[9_000_000:][:9]]
    assert files.sha256(f"gs://{bucket}/d/streamed") == files.sha256(str(tmp_path / "local"))
    assert [record.message for record in caplog.records if record.levelno >= logging.WARNING] == []
    assert methods(gcs).count("GetStorageLayout") == 1


@each_kind
def test_a_file_is_replaced_whole_or_not_at_all(gcs, bucket):
    location = f"gs://{bucket}/d/weights"
    files.write_file(location, b"first")
    assert files.Folder(f"gs://{bucket}/d").read("weights") == b"first"

    def write_half():
        with files.writing(location) as stream:
            stream.write(bytes(9 * 2**20))
            assert gcs.objects[f"{bucket}/d/weights"] == b"first"
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_half()
    assert gcs.objects == {f"{bucket}/d/weights": b"first"}
    files.write_file(location, b"second")
    assert files.Folder(f"gs://{bucket}/d").read("weights") == b"second"
    assert not any((own.method, own.name) == ("BidiWriteObject", f"{bucket}/d/weights") for own in gcs.requests)


@each_kind
def test_a_removed_folder_leaves_nothing_and_a_refused_removal_is_an_error(gcs, bucket):
    for number in range(120):
        gcs.put(f"{bucket}/run/step/{number % 3}/{number}", b"x")
    folder = files.Folder(f"gs://{bucket}/run")
    gcs.read_only.add(bucket)
    with pytest.raises(OSError, match=r"does not have storage\.objects\.delete"):
        folder.remove("step")
    gcs.read_only.clear()
    folder.remove("step")
    assert (folder.names(), gcs.objects, gcs.folders - {f"{bucket}/run/"}) == ([], {}, set())
    assert "BATCH" in methods(gcs)


@pytest.mark.parametrize("path", ["hierarchical/d", "hierarchical/d/*", "zonal/d", "zonal/d/**/*.txt"])
def test_real_folders_give_the_same_tokens_and_are_prepared_once(gcs, path):
    bucket = path.partition("/")[0]
    gcs.put(f"{bucket}/d/sub/a.txt", TEXT)
    gcs.add_folders(f"{bucket}/d/empty.txt/")
    corpus = prepare_corpus(f"gs://{path}", min_tokens=16)
    name = corpus.location.removeprefix("gs://")
    assert gcs.objects[name] == TEXT + b"\0"
    gcs.requests.clear()
    assert prepare_corpus(f"gs://{path}", min_tokens=16) == corpus
    assert [request.name[-5:] for request in gcs.requests if request.byte_range] == [".json"]


def test_data_that_was_never_finalized_is_read_whole(gcs):
    """It is how gcsfs leaves a file in a zonal bucket, unless it is told otherwise."""
    gcs.put("zonal/a.txt", TEXT, finalized=False)
    assert gcs.objects[prepare_corpus("gs://zonal/a.txt", min_tokens=16).location[5:]] == TEXT + b"\0"


def test_a_bucket_whose_layout_is_denied_is_used_as_a_flat_one(gcs):
    gcs.hides_layouts = True
    CheckpointStore("gs://bucket/run").claim({"key": 1})
    assert CheckpointStore("gs://bucket/run").identity() == {"key": 1}
    assert methods(gcs).count("GetStorageLayout") == 1


def test_blocked_grpc_is_named_with_the_way_around_it(gcs, monkeypatch, caplog):
    monkeypatch.setattr(files, "GRPC_RETRY_S", 0.01)
    gcs.grpc = "refused"
    gcs.put("bucket/a.txt", TEXT)
    fix = r"gRPC.*GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT=false and TENSORSTORE_GCS_BACKEND=gcs"
    with pytest.raises(InputError, match=rf"^Can't read gs://bucket/a\.txt: .*{fix}"):
        prepare_corpus("gs://bucket/a.txt", min_tokens=16)
    with pytest.raises(InputError, match=rf"^Can't use gs://bucket/run for checkpoints: .*{fix}"):
        CheckpointStore("gs://bucket/run").claim({})
    found = diagnose_storage(writer.leave_mark("gs://bucket/run", "token", 0), "")
    assert "TENSORSTORE_GCS_BACKEND=gcs" in found.fix
    assert not found.permanent  # A network that is down looks the same.
    assert not caplog.records


def test_an_emulator_gets_neither_credentials_nor_grpc(gcs, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", gcs.url)
    files.write_file("gs://bucket/a", b"x")
    assert (files.cloud().credentials.credentials, methods(gcs)) == (None, ["POST"])
    assert gcs.objects == {"bucket/a": b"x"}
