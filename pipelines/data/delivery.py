"""Gets a token file to hosts that share no disk with the driver."""

import hashlib
import os
import shutil
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pipelines.data import storage
from pipelines.data.corpus import Corpus
from pipelines.data.storage import Progress
from tpu_ray.errors import InputError
from tpu_ray.text import name_hosts, size

# Every host gets the whole file, in its temporary folder, and again after each move to other hosts.
MOST_SHIPPED_BYTES = 2 * 2**30
# An actor holds a few copies of a chunk while it relays it.
CHUNK_BYTES = 2 * 2**20

_SAMPLES = 16
_SAMPLE_BYTES = 4096


def check_deliverable(corpus: Corpus, *, ship: bool = False) -> None:
    """Refuses, before there is a cluster, what `deliver` is sure to refuse.

    Without `ship` nothing is sure: only the hosts can say whether they mount the token file's folder.
    """
    if ship and not storage.is_remote(corpus.location) and corpus.num_bytes > MOST_SHIPPED_BYTES:
        raise InputError(f"{_over_limit(corpus)} Set data.cache_dir to a gs:// URL, or use less data.")


def deliver(
    corpus: Corpus, run: Callable[..., list[Any]], progress: Progress | None = None, *, ship: bool = False
) -> Corpus:
    """The corpus in a form that works on every host. `run` is `Gang.run`; call this again after a move to other hosts.

    The token file is used in place if every host can read it, and shipped otherwise. `ship` ships a local file even
    then. `progress` gets the bytes shipped and their total.
    """
    check_deliverable(corpus, ship=ship)
    in_place, remote = replace(corpus, shipped=False), storage.is_remote(corpus.location)
    if remote or not ship:
        try:
            expected = _fingerprint(in_place)
        except OSError as error:
            raise _lost(corpus, storage.reason(error)) from error
        problems = _by_rank(run(_why_unreadable, in_place, expected))
        if not problems:
            return in_place
        cause = f"{storage.shown(corpus.location)} can't be read on {_first_problem(problems)}"
        if remote:
            raise InputError(f"{cause}. Give the hosts access, or set data.cache_dir to a local folder to ship it.")
        if corpus.num_bytes > MOST_SHIPPED_BYTES:
            raise InputError(
                f"{_over_limit(corpus)} {cause}. "
                "Set data.cache_dir to a gs:// URL, or to a folder that every host mounts at the same path."
            )
    return _ship(replace(corpus, shipped=True), run, progress or (lambda done, total: None))


def _ship(corpus: Corpus, run: Callable[..., list[Any]], progress: Progress) -> Corpus:
    if all(run(_has_copy, corpus)):
        return corpus
    _check_hosts(run(_start_copy, corpus))
    for offset in range(0, corpus.num_bytes, CHUNK_BYTES):
        try:
            [chunk] = storage.read_ranges(corpus.location, [offset], min(CHUNK_BYTES, corpus.num_bytes - offset))
        except OSError as error:
            raise _lost(corpus, storage.reason(error)) from error
        run(_append, corpus, chunk)
        progress(offset + len(chunk), corpus.num_bytes)
    if damaged := [rank for rank, intact in enumerate(run(_finish_copy, corpus)) if not intact]:
        raise _lost(corpus, f"the copy on {name_hosts(damaged)} does not match its hash")
    return corpus


def _check_hosts(answers: list[str | None]) -> None:
    if problems := _by_rank(answers):
        raise InputError(
            f"The token file can't be shipped to {_first_problem(problems)}. "
            "Make room there, or set data.cache_dir to a gs:// URL or a shared mount."
        )


def _by_rank(answers: list[str | None]) -> dict[int, str]:
    return {rank: problem for rank, problem in enumerate(answers) if problem}


def _first_problem(problems: dict[int, str]) -> str:
    return f"{name_hosts(problems)}: {problems[min(problems)]}"


def _over_limit(corpus: Corpus) -> str:
    return f"The token file has {size(corpus.num_bytes)}, and at most {size(MOST_SHIPPED_BYTES)} is shipped to hosts."


def _lost(corpus: Corpus, problem: str) -> InputError:
    return InputError(f"Can't deliver {storage.shown(corpus.location)}: {problem}. Run again to rebuild it.")


def _fingerprint(corpus: Corpus) -> str:
    """The size and samples from all through the file. Its name holds the full hash, which is too slow to check here."""
    with storage.as_os_error(corpus.location):
        num_bytes, _ = storage.size_and_stamp(corpus.location)
    if num_bytes != corpus.num_bytes:
        raise OSError(f"it has {num_bytes:,} bytes, not {corpus.num_bytes:,}")
    length = min(_SAMPLE_BYTES, num_bytes)
    starts = sorted({(num_bytes - length) * sample // (_SAMPLES - 1) for sample in range(_SAMPLES)})
    return hashlib.sha256(b"".join(storage.read_ranges(corpus.location, starts, length))).hexdigest()


# The rest runs on the hosts.


def _why_unreadable(corpus: Corpus, fingerprint: str) -> str | None:
    try:
        return None if _fingerprint(corpus) == fingerprint else "the file there has other content"
    except OSError as error:
        return storage.reason(error)
    except InputError as missing_extra:
        return str(missing_extra)


def _has_copy(corpus: Corpus) -> bool:
    copy = corpus.file_on_this_host()
    return os.path.exists(copy) and storage.sha256(copy) == corpus.digest


def _partial(corpus: Corpus) -> str:
    return corpus.file_on_this_host() + ".partial"


def _start_copy(corpus: Corpus) -> str | None:
    folder = os.path.dirname(_partial(corpus))
    try:
        open(_partial(corpus), "wb").close()
        free = shutil.disk_usage(folder).free
    except OSError as error:
        return f"{folder}: {storage.reason(error)}"
    return (
        None if free >= corpus.num_bytes else f"it needs {size(corpus.num_bytes)}, and {folder} has {size(free)} free"
    )


def _append(corpus: Corpus, chunk: bytes) -> None:
    with open(_partial(corpus), "ab") as file:
        file.write(chunk)


def _finish_copy(corpus: Corpus) -> bool:
    if storage.sha256(_partial(corpus)) != corpus.digest:
        os.remove(_partial(corpus))
        return False
    os.replace(_partial(corpus), corpus.file_on_this_host())
    return True
