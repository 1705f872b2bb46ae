"""A script's working folder on a host. These run in the actor."""

import io
import shutil
import tarfile
from pathlib import Path

_MAX_BYTES_OF_A_HOST = 64 * 2**20
_MAX_BYTES_OF_ALL = 2**30


def max_returned_bytes(num_hosts: int) -> int:
    """By each host. The driver holds them all in memory."""
    return min(_MAX_BYTES_OF_A_HOST, _MAX_BYTES_OF_ALL // num_hosts)


def _folder(name: str) -> Path:
    # Not a temporary folder: what a script writes must outlast the gang.
    return Path.home() / ".cache" / "tpu-ray" / "exec" / name


def unpack(name: str, archive: bytes) -> str:
    """Only the first time, so that a restarted script finds what it wrote before."""
    folder = _folder(name)
    if not folder.exists():
        partial = folder.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        extract(archive, partial)
        partial.rename(folder)
    return str(folder)


def extract(archive: bytes, folder: Path) -> None:
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        if hasattr(tarfile, "data_filter"):  # From Python 3.11.4.
            files.extraction_filter = tarfile.data_filter
        files.extractall(folder)


def written_files(name: str, shipped: bytes, max_bytes: int) -> bytes | str | None:
    """An archive of what the script wrote; or, if that is too much, where it is."""
    folder = _folder(name)
    with tarfile.open(fileobj=io.BytesIO(shipped)) as files:
        times = {member.name: member.mtime for member in files}
    written = [
        path
        for path in folder.rglob("*")
        if path.is_file()
        and "__pycache__" not in path.parts
        and abs(path.stat().st_mtime - times.get(str(path.relative_to(folder)), 0)) > 1e-3
    ]
    if sum(path.stat().st_size for path in written) > max_bytes:
        return str(folder)
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", dereference=True) as archive:
        for path in written:
            archive.add(path, str(path.relative_to(folder)))
    return buffer.getvalue() if written else None


def remove(name: str) -> None:
    shutil.rmtree(_folder(name), ignore_errors=True)
