"""A launch is one use of a run folder. Its own files sit in launches/N, where a later launch can't replace them."""

import json
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from tpu_ray.core.files import write_file
from tpu_ray.tracking.files import FORMAT_VERSION, check_version

EVENTS = "events.jsonl"
LOG = "run.log"
SUMMARY = "summary.json"
MODEL = "model"


@dataclass(frozen=True)
class Launch:
    """One numbered use of a run folder."""

    folder: Path
    number: int

    @classmethod
    def begin(cls, folder: Path) -> "Launch":
        (folder / "launches").mkdir(parents=True, exist_ok=True)
        for number in count(max((launch.number for launch in launches(folder)), default=0) + 1):
            launch = cls(folder, number)
            with suppress(FileExistsError):  # another process took this number
                launch.path.mkdir()
                break
        sizes = {name: (folder / name).stat().st_size for name in (EVENTS, LOG) if (folder / name).exists()}
        write_file(launch.path / "start.json", json.dumps({"version": FORMAT_VERSION, "offsets": sizes}))
        return launch

    @property
    def path(self) -> Path:
        return self.folder / "launches" / str(self.number)

    def kept_copy(self, name: str) -> Path:
        return self.path / "files" / name

    def start_of(self, name: str) -> int | None:
        """Where this launch's part of a shared file begins. None if there was no such launch."""
        path = self.path / "start.json"
        try:
            stored = json.loads(path.read_bytes())
        except (OSError, ValueError):
            return None
        check_version(stored, path)
        return int(stored["offsets"].get(name, 0))


def launches(folder: Path) -> list[Launch]:
    """Oldest first."""
    numbers = sorted(int(path.name) for path in folder.glob("launches/*") if path.name.isdecimal())
    return [Launch(folder, number) for number in numbers]
