"""Finds the files that `data.path` names, in an order that is the same on every machine."""

import glob
import os
import re
import stat
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from tpu_ray.core import InputError, files
from tpu_ray.core.files import shown

# Where a cache keeps its files. Never input, even when the cache lies inside the corpus.
CACHE_SUBFOLDER = "prepared-corpora"

_WILDCARD = re.compile(r"[*?\[]")
_JUNK = re.compile(
    rf"\..*|~\$.*|.*~|#.*#|thumbs\.db|desktop\.ini|icon\r|__macosx|__pycache__|.*:zone\.identifier|{CACHE_SUBFOLDER}",
    re.I | re.S,
)
# The last two hold the paths and flags of one build, which would make the corpus differ from machine to machine.
_NOT_LIBRARY = re.compile(r"\..*|(site|dist)-packages|tests?|idle_test|__pycache__|config-.*|_sysconfigdata.*")


@dataclass(frozen=True)
class SourceFile:
    """One of the files that `data.path` names."""

    location: str
    size: int
    stamp: str


class _NotFound(OSError):
    """The path names nothing."""


def standard_library() -> list[SourceFile]:
    root = sysconfig.get_path("stdlib")
    sources = _local_sources([path for path in _walk(root, _NOT_LIBRARY.fullmatch, set()) if path.endswith(".py")])
    if not sources:
        raise InputError(f"The default corpus is Python's own source, but {shown(root)} holds none. Set data.path.")
    return sources


def find_sources(location: str, key: str = "data.path") -> list[SourceFile]:
    """A name that exists is taken literally; only otherwise is it a pattern."""
    try:
        with files.as_os_error(location):
            sources = _find_remote(location) if files.is_remote(location) else _find_local(location)
    except _NotFound:
        problem = "matches no file" if _WILDCARD.search(location) else "does not exist"
        raise InputError(f"{key} {problem}: {shown(location)}") from None
    except OSError as error:
        raise InputError(f"Can't read {shown(error.filename or location)}: {files.reason(error)}.") from error
    if not sources:
        raise InputError(f"{key} is empty: there are no files in {shown(location)}, hidden ones aside.")
    return sources


def _fixed_folder(location: str) -> str:
    """The part of a pattern before the first name with a wildcard."""
    return _WILDCARD.split(location)[0].rpartition("/")[0]


def _has_junk(relative_path: str) -> bool:
    return any(_JUNK.fullmatch(name) for name in relative_path.split("/"))


def _in_order(location: str) -> list[str]:
    return location.split("/")


def _find_local(location: str) -> list[SourceFile]:
    if os.path.lexists(location) or not _WILDCARD.search(location):
        matches = [location]
        if not os.path.lexists(location) and os.access(_existing_parent(location), os.X_OK):
            raise _NotFound
    else:
        # Brackets in the folders that lead to the pattern are literal too.
        root = _existing_parent(location)
        found = glob.glob(os.path.relpath(location, root), root_dir=root, recursive=True)
        matches = [os.path.join(root, match) for match in sorted(found) if not _has_junk(match)]
        if not matches:
            raise _NotFound
    seen: set[str] = set()
    paths: list[str] = []
    for match in matches:
        paths += _walk(match, _JUNK.fullmatch, seen) if os.path.isdir(match) else [match]
    return _local_sources(paths)


def _existing_parent(path: str) -> str:
    while not os.path.isdir(path):
        path = os.path.dirname(path)
    return path


def _walk(folder: str, leave_out: Callable[[str], object], seen: set[str]) -> Iterator[str]:
    """Follows links, but enters each folder once."""
    real = os.path.realpath(folder)
    if real in seen:
        return
    seen.add(real)
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if not leave_out(entry.name):
            yield from _walk(entry.path, leave_out, seen) if entry.is_dir() else [entry.path]


def _local_sources(paths: list[str]) -> list[SourceFile]:
    sources = []
    for path in sorted(set(paths), key=_in_order):
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise InputError(f"{shown(path)} is a pipe or a device. Save its content to a file, and give that.")
        sources.append(SourceFile(path, *files.size_and_stamp(path)))
    return sources


def _find_remote(location: str) -> list[SourceFile]:
    cloud = files.cloud()
    files.require_reachable(location)
    try:
        info = cloud.info(location)
    except FileNotFoundError:
        root = _fixed_folder(location)
        matches = cloud.glob(location, detail=True) if _WILDCARD.search(location) else {}
        if not matches:
            raise _NotFound from None
    else:
        root, matches = location, {info["name"]: info}
    objects: dict[str, dict[str, Any]] = {}
    for name, info in matches.items():
        objects.update(cloud.find(name, detail=True) if info["type"] == "directory" else {name: info})
    sources = []
    for name in sorted(objects, key=_in_order):
        url, info = files.GS + name, objects[name]
        if info["type"] == "directory" or name.endswith("/") or _has_junk(url.removeprefix(root)):
            continue
        if info.get("contentEncoding") == "gzip":
            # Cloud Storage unpacks these on the way and ignores ranges, so they can't be read in pieces.
            raise InputError(
                f"{shown(url)} is stored with Content-Encoding: gzip. "
                "Remove that with `gcloud storage objects update --clear-content-encoding`; it is then read as gzip."
            )
        sources.append(SourceFile(url, info["size"], files.object_stamp(info)))
    return sources
