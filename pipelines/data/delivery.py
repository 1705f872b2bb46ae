"""Lets every host read the token file: in place where they can, and else by shipping it."""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from pipelines.data.corpus import TokenData
from tpu_ray import GangError
from tpu_ray.core import InputError, files, size, transfer
from tpu_ray.core.files import Progress
from tpu_ray.diagnosis.storage import diagnose_storage

Data = TypeVar("Data", bound=TokenData)

# Every host gets the whole file, in its temporary folder, and again after each move to other hosts.
MAX_SHIPPED_BYTES = 2 * 2**30

_SAMPLES = 16
_SAMPLE_BYTES = 4096


def check_deliverable(corpus: TokenData, *, ship: bool = False) -> None:
    """Refuses, before there is a cluster, what `deliver` is sure to refuse.

    Without `ship` nothing is sure: only the hosts can say whether they mount the token file's folder.
    """
    if ship and not files.is_remote(corpus.location) and corpus.num_bytes > MAX_SHIPPED_BYTES:
        raise InputError(f"{_over_limit(corpus)} Set data.cache_dir to a gs:// URL, or use less data.")


def deliver(corpus: Data, run: transfer.Run, progress: Progress | None = None, *, ship: bool = False) -> Data:
    """The corpus in a form that works on every host. Call this again after a move to other hosts.

    The token file is used in place if every host can read it, and shipped otherwise. `ship` ships a local file even
    then. `progress` gets the bytes shipped and their total.
    """
    check_deliverable(corpus, ship=ship)
    in_place, remote = replace(corpus, copy=None), files.is_remote(corpus.location)
    if remote or not ship:
        try:
            expected = _fingerprint(in_place)
        except OSError as error:
            _raise_if_outage(f"{files.shown(corpus.location)} can't be read on the driver: {files.reason(error)}")
            raise _lost(corpus, files.reason(error)) from error
        problem = transfer.first_problem(run(_why_unreadable, in_place, expected))
        if not problem:
            return in_place
        cause = f"{files.shown(corpus.location)} can't be read on {problem}"
        if remote:
            _raise_if_outage(cause)
            raise InputError(f"{cause}. Give the hosts access, or set data.cache_dir to a local folder to ship it.")
        if corpus.num_bytes > MAX_SHIPPED_BYTES:
            raise InputError(
                f"{_over_limit(corpus)} {cause}. "
                "Set data.cache_dir to a gs:// URL, or to a folder that every host mounts at the same path."
            )
    return _ship(corpus, run, progress)


def _ship(corpus: Data, run: transfer.Run, progress: Progress | None) -> Data:
    file = transfer.File(Path(corpus.location), Path(corpus.location).name, corpus.num_bytes, corpus.digest)
    copy = f"corpus-{corpus.digest}"
    try:
        transfer.upload("The token file", [file], copy, run, progress)
    except transfer.NoRoom as error:
        raise InputError(f"{error} Make room there, or set data.cache_dir to a gs:// URL or a shared mount.") from None
    except OSError as error:
        raise _lost(corpus, files.reason(error)) from error
    return replace(corpus, copy=copy)


def _raise_if_outage(problem: str) -> None:
    """This also runs during recovery, where it is worth another try."""
    if (found := diagnose_storage(problem, problem)) and not found.permanent:
        raise GangError(found)


def _over_limit(corpus: TokenData) -> str:
    return f"The token file has {size(corpus.num_bytes)}, and at most {size(MAX_SHIPPED_BYTES)} is shipped to hosts."


def _lost(corpus: TokenData, problem: str) -> InputError:
    return InputError(f"Can't deliver {files.shown(corpus.location)}: {problem}. Run again to rebuild it.")


def _fingerprint(corpus: TokenData) -> str:
    """The size and samples from all through the file. Its name holds the full hash, which is too slow to check here."""
    with files.as_os_error(corpus.location):
        num_bytes, _ = files.size_and_stamp(corpus.location)
    if num_bytes != corpus.num_bytes:
        raise OSError(f"it has {num_bytes:,} bytes, not {corpus.num_bytes:,}")
    length = min(_SAMPLE_BYTES, num_bytes)
    starts = sorted({(num_bytes - length) * sample // (_SAMPLES - 1) for sample in range(_SAMPLES)})
    return hashlib.sha256(b"".join(files.read_ranges(corpus.location, starts, length))).hexdigest()


def _why_unreadable(corpus: TokenData, fingerprint: str) -> str | None:
    """Runs on the hosts."""
    try:
        return None if _fingerprint(corpus) == fingerprint else "the file there has other content"
    except OSError as error:
        return files.reason(error)
    except InputError as missing_extra:
        return str(missing_extra)
