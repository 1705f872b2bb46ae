"""The one way in which files move between the driver and the hosts: in chunks of bounded size.

The caller says how a function is run on the hosts, so the same code serves the runtimes and the actors.
"""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from tpu_ray.core.errors import InputError
from tpu_ray.core.files import Progress, is_remote, partial_of, publish, reason, remove, sha256
from tpu_ray.core.text import name_hosts, size

Run = Callable[..., list[Any]]
"""Takes a function and its arguments, as `Gang.run` does."""

# A chunk counts as an actor's memory while it is relayed. Larger ones are not much faster.
CHUNK_BYTES = 4 * 2**20


class NoRoom(InputError):
    """A host's disk can't take the files."""


@dataclass(frozen=True)
class File:
    """A file to be copied."""

    path: Path
    name: str
    """The copy's path below its folder."""
    num_bytes: int
    sha256: str | None = None
    """If given, an uploaded copy is checked against it."""
    mtime_ns: int | None = None
    is_executable: bool = False

    @classmethod
    def at(cls, path: Path, root: Path) -> "File":
        found, name = path.stat(), str(path.relative_to(root))
        return cls(path, name, found.st_size, None, found.st_mtime_ns, bool(found.st_mode & 0o100))


@dataclass(frozen=True)
class Part:
    """A stretch of a file, with its bytes once it has been read."""

    file: File
    offset: int
    length: int
    data: bytes = b""


Chunk = list[Part]


def files_below(folder: Path) -> list[File]:
    return [File.at(path, folder) for path in sorted(folder.rglob("*")) if path.is_file()]


def split(files: Iterable[File]) -> Iterator[Chunk]:
    """Small files share a chunk, and a large one takes several."""
    chunk, room = [], CHUNK_BYTES
    for file in files:
        offset = 0
        while True:
            chunk.append(Part(file, offset, min(room, file.num_bytes - offset)))
            offset, room = offset + chunk[-1].length, room - chunk[-1].length
            if not room:
                yield chunk
                chunk, room = [], CHUNK_BYTES
            if offset == file.num_bytes:
                break
    if chunk:
        yield chunk


def read(chunk: Chunk) -> Chunk:
    parts = []
    for part in chunk:
        with part.file.path.open("rb") as source:
            source.seek(part.offset)
            parts.append(replace(part, data=source.read(part.length)))
        if len(parts[-1].data) < part.length:
            raise OSError(f"{part.file.path} shrank while it was being copied")
    return parts


def write(folder: Path, chunk: Chunk) -> None:
    """A file's chunks come in order."""
    for part in chunk:
        path = folder / part.file.name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab" if part.offset else "wb") as copy:
            copy.write(part.data)
        if part.file.is_executable:
            path.chmod(path.stat().st_mode | 0o111)
        if part.file.mtime_ns is not None:
            os.utime(path, ns=(part.file.mtime_ns, part.file.mtime_ns))


def download(files: Iterable[File], folder: Path, run_on_host: Callable[..., Any]) -> None:
    """From one host to a folder of the driver."""
    for chunk in split(files):
        write(folder, run_on_host(read, chunk))


def upload(
    what: str,
    files: Sequence[File],
    copy: str,
    run: Run,
    progress: Progress | None = None,
    chunks: Iterable[Chunk] | None = None,
) -> None:
    """Fills `folder_on_this_host(copy)`, whole or not at all, where it is missing. Other content needs another `copy`.

    `what` names the files to the user. `chunks` has their content, if that was read earlier. A file that can't be
    read, or that arrives damaged, is an OSError.
    """
    if all(run(_has_copy, copy, files)):
        return
    if problem := first_problem(run(_start_copy, copy, files)):
        raise NoRoom(f"{what} can't be shipped to {problem}.")
    done, total = 0, sum(file.num_bytes for file in files)
    for chunk in map(read, split(files)) if chunks is None else chunks:
        run(_write_chunk, copy, chunk)
        done += sum(part.length for part in chunk)
        if progress:
            progress(done, total)
    if damaged := [rank for rank, intact in enumerate(run(_finish_copy, copy, files)) if not intact]:
        raise OSError(f"the copy on {name_hosts(damaged)} does not match its hash")


def first_problem(by_rank: Sequence[str | None]) -> str | None:
    """Names all the hosts that have a problem, and gives that of the first."""
    ranks = [rank for rank, problem in enumerate(by_rank) if problem]
    return f"{name_hosts(ranks)}: {by_rank[ranks[0]]}" if ranks else None


# The rest runs on the hosts.


def folder_on_this_host(copy: str) -> str:
    """In the host's temporary folder, unless `copy` is absolute, a gs:// URL, or starts with ~."""
    return copy if is_remote(copy) else os.path.join(tempfile.gettempdir(), os.path.expanduser(copy))


def _partial(copy: str) -> Path:
    return partial_of(Path(folder_on_this_host(copy)))


def _is_intact(folder: Path, files: Sequence[File]) -> bool:
    hashed = [(folder / file.name, file.sha256) for file in files if file.sha256]
    return folder.is_dir() and all(path.exists() and sha256(str(path)) == digest for path, digest in hashed)


def _has_copy(copy: str, files: Sequence[File]) -> bool:
    """A damaged one is removed."""
    folder = Path(folder_on_this_host(copy))
    if not _is_intact(folder, files):
        shutil.rmtree(folder, ignore_errors=True)
    return folder.is_dir()


def _start_copy(copy: str, files: Sequence[File]) -> str | None:
    """Gives the problem, if there is one. A host that has its copy keeps it: a script may have written there."""
    partial, needed = _partial(copy), sum(file.num_bytes for file in files)
    try:
        remove(partial)
        if os.path.isdir(folder_on_this_host(copy)):
            return None
        partial.mkdir(parents=True)
        free = shutil.disk_usage(partial).free
    except OSError as error:
        return f"{partial.parent}: {reason(error)}"
    return None if free >= needed else f"it needs {size(needed)}, and {partial.parent} has {size(free)} free"


def _write_chunk(copy: str, chunk: Chunk) -> None:
    if _partial(copy).is_dir():
        write(_partial(copy), chunk)


def _finish_copy(copy: str, files: Sequence[File]) -> bool:
    partial, folder = _partial(copy), Path(folder_on_this_host(copy))
    if _is_intact(partial, files):
        publish(partial, folder)
    remove(partial)
    return folder.is_dir()
