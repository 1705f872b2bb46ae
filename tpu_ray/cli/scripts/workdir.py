"""A script's working folder on a host. These functions run in the actor."""

import shutil
from dataclasses import replace
from pathlib import Path

from tpu_ray.core.transfer import File, files_below, folder_on_this_host

_MAX_BYTES_OF_A_HOST = 64 * 2**20
_MAX_BYTES_OF_ALL = 2**30
# Some file systems round a modification time.
_SAME_TIME_NS = 10**6


def max_returned_bytes(num_hosts: int) -> int:
    """By each host. The slice is held until they have all reached the driver."""
    return min(_MAX_BYTES_OF_A_HOST, _MAX_BYTES_OF_ALL // num_hosts)


def folder_name(execution_id: str) -> str:
    # Not a temporary folder: what a script writes must outlast the gang.
    return f"~/.cache/tpu-ray/exec/{execution_id}"


def written_files(name: str, start: str, shipped: list[File]) -> list[File]:
    """What the script wrote, named from its working folder `start`. What lies outside of that is below `project`."""
    folder, times = folder_on_this_host(name), {file.name: file.mtime_ns or 0 for file in shipped}

    def renamed(file: File) -> File:
        path = Path(file.name)
        return replace(file, name=str(path.relative_to(start) if path.is_relative_to(start) else "project" / path))

    return [
        renamed(file)
        for file in files_below(Path(folder))
        if "__pycache__" not in Path(file.name).parts
        and abs((file.mtime_ns or 0) - times.get(file.name, 0)) > _SAME_TIME_NS
    ]


def remove(name: str) -> None:
    shutil.rmtree(folder_on_this_host(name), ignore_errors=True)
