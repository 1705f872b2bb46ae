"""Copies files from the driver's disk to a folder in each host's temporary folder, whole or not at all."""

import shutil
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tpu_ray.core.errors import InputError
from tpu_ray.core.files import Progress, reason
from tpu_ray.core.files import sha256 as sha256_of
from tpu_ray.core.text import name_hosts, size

Run = Callable[..., list[Any]]
"""`Gang.run`."""

# A chunk counts as an actor's memory while it is relayed. Larger ones are not much faster.
CHUNK_BYTES = 4 * 2**20


class NoRoom(InputError):
    pass


@dataclass(frozen=True)
class File:
    path: Path
    """On the driver. The copies take its last part as their name."""
    num_bytes: int
    sha256: str | None = None
    """If given, the copies are checked against it."""


def ship(what: str, files: Sequence[File], copy: str, run: Run, progress: Progress | None = None) -> None:
    """Fills `folder_on_this_host(copy)` on every host, unless all have it. So other content needs another `copy`.

    `what` names the files to the user. A file that can't be read, or that arrives damaged, is an OSError.
    """
    if all(run(_has_copy, copy, files)):
        return
    if problem := first_problem(run(_start_copy, copy, files)):
        raise NoRoom(f"{what} can't be shipped to {problem}.")
    done, total = 0, sum(file.num_bytes for file in files)
    for file in files:
        with file.path.open("rb") as source:
            while chunk := source.read(CHUNK_BYTES):
                run(_append, copy, file.path.name, chunk)
                done += len(chunk)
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
    """An absolute path stays as it is."""
    return str(Path(tempfile.gettempdir(), copy))


def _partial(copy: str) -> Path:
    return Path(folder_on_this_host(f"{copy}.partial"))


def _is_intact(folder: Path, files: Sequence[File]) -> bool:
    paths = [(folder / file.path.name, file.sha256) for file in files]
    return all(path.exists() and (not sha256 or sha256_of(str(path)) == sha256) for path, sha256 in paths)


def _has_copy(copy: str, files: Sequence[File]) -> bool:
    return _is_intact(Path(folder_on_this_host(copy)), files)


def _start_copy(copy: str, files: Sequence[File]) -> str | None:
    """Gives the problem, if there is one."""
    partial, needed = _partial(copy), sum(file.num_bytes for file in files)
    for old in (folder_on_this_host(copy), partial):
        shutil.rmtree(old, ignore_errors=True)
    try:
        partial.mkdir()
        for file in files:
            (partial / file.path.name).touch()
        free = shutil.disk_usage(partial).free
    except OSError as error:
        return f"{partial.parent}: {reason(error)}"
    return None if free >= needed else f"it needs {size(needed)}, and {partial.parent} has {size(free)} free"


def _append(copy: str, name: str, chunk: bytes) -> None:
    with open(_partial(copy) / name, "ab") as file:
        file.write(chunk)


def _finish_copy(copy: str, files: Sequence[File]) -> bool:
    if not _is_intact(_partial(copy), files):
        shutil.rmtree(_partial(copy))
        return False
    _partial(copy).rename(folder_on_this_host(copy))
    return True
