"""One host's part in exporting the trained model: to its own temporary folder, or to storage that all hosts share."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Protocol

from tpu_ray.core.files import Folder, as_os_error, copy_file, write_file
from tpu_ray.core.messages import Phase
from tpu_ray.core.transfer import File, files_below
from tpu_ray.frameworks.protocol import Engine, Phases
from tpu_ray.frameworks.stored import safetensors_header
from tpu_ray.training.export_checks import broken_export, find_export_problem
from tpu_ray.workload import Workload, optional_method


class ShardedExport(Protocol):
    """What `_sharded_export(state)` gives, in place of `export`, from the state as it lies on the devices.

    It is not public. No host ever holds the whole model.
    """

    num_bytes: int

    @property
    def weight_files(self) -> Sequence[str]:
        """In safetensors."""

    def gather(self, file: str, keep: bool) -> Callable[[], bytes]:
        """All hosts take part. On the one that is to `keep` the file, the result makes its content."""

    def other_files(self) -> Mapping[str, bytes]:
        """The one that makes the folder a model comes last."""


class Exporter:
    """Every host's is called at once."""

    def __init__(self, workload: Workload, engine: Engine, phases: Phases, rank: int, num_hosts: int) -> None:
        self._engine, self._phases, self._rank, self._num_hosts = engine, phases, rank, num_hosts
        sharded = optional_method(workload, "_sharded_export")
        self._sharded: ShardedExport | None = sharded(engine.state) if sharded else None
        self._exports = bool(sharded) or hasattr(workload, "export")
        self._temporary: TemporaryDirectory[str] | None = None

    def sharded_bytes(self) -> int:
        return self._sharded.num_bytes if self._sharded else 0

    def write_weights(self, location: str, writers: int | None = None) -> None:
        """The hosts gather a file each, and then all write at once."""
        sharded, writers = self._sharded, writers or self._num_hosts
        assert sharded
        for first in range(0, len(sharded.weight_files), writers):
            with self._phases.phase(Phase.SAVING), as_os_error(location):
                files = sharded.weight_files[first : first + writers]
                contents = [sharded.gather(file, keep=index == self._rank) for index, file in enumerate(files)]
                if self._rank < len(files):
                    write_file(f"{location}/{files[self._rank]}", contents[self._rank](), durable=True)
                del contents

    def write_rest(self, location: str) -> None:
        """Once every host has written its weights."""
        assert self._sharded
        if self._rank == 0:
            with self._phases.phase(Phase.SAVING), as_os_error(location):
                for file in self._sharded.weight_files:
                    safetensors_header(f"{location}/{file}")
                for file, content in self._sharded.other_files().items():
                    write_file(f"{location}/{file}", content, durable=True)

    def export(self) -> list[File]:
        """To a temporary folder of host 0, which alone has anything to list."""
        if not self._exports:
            return []
        self._temporary = TemporaryDirectory(prefix="export-") if self._rank == 0 else None
        folder = Path(self._temporary.name) if self._temporary else None
        if self._sharded:
            self.write_weights(str(folder), writers=1)
            self.write_rest(str(folder))
        with self._phases.phase(Phase.SAVING):
            if not self._sharded:
                self._engine.export(folder)
            if folder is None:
                return []
            files = files_below(folder)
            if problem := find_export_problem(folder):
                raise broken_export(problem, "\n".join(f"{file.name}: {file.num_bytes} bytes" for file in files))
        return files

    def copy_to(self, location: str) -> None:
        for file in files_below(Path(self._temporary.name)) if self._temporary else ():
            with self._phases.phase(Phase.SAVING), as_os_error(location):
                copy_file(file.path, Folder(location).path(file.name))

    def discard(self) -> None:
        if self._temporary:
            self._temporary.cleanup()
