"""Which code a run used: a copy of the modules that were shipped to the hosts, and their git commit."""

import subprocess
from pathlib import Path

from tpu_ray.core.files import write_file
from tpu_ray.core.redaction import redact
from tpu_ray.core.transfer import Chunk
from tpu_ray.tracking.run_folder import RunFolder

FOLDER = "code"

_GIT_TIMEOUT_S = 10
_OURS = Path(__file__).resolve().parents[2]


class ShippedCode:
    """Keeps with the launch the very bytes that the hosts got, but for secrets."""

    def __init__(self, folder: RunFolder, source: Path) -> None:
        """`source` is the user's folder. What lies beside tpu_ray itself is theirs only if they work there."""
        self._folder, self._left_out = folder, None if source.resolve() == _OURS else _OURS
        self._kept: dict[str, int] = {}
        self._unfinished = b""

    def keep(self, chunk: Chunk) -> None:
        """Each start of the runtimes sends all again, so only what has changed is written."""
        files = {}
        for part in chunk:
            data = self._unfinished = (self._unfinished if part.offset else b"") + part.data
            is_theirs = not self._left_out or part.file.path.resolve() != self._left_out / part.file.name
            if is_theirs and len(data) == part.file.num_bytes and self._kept.get(part.file.name) != hash(data):
                files[part.file.name], self._kept[part.file.name] = data, hash(data)
        if files:
            self._folder.in_turn(self._write, files)
            self._folder.emit("code_shipped", files=len(files), artifacts=[FOLDER])

    def _write(self, files: dict[str, bytes]) -> None:
        for name, data in files.items():
            masked = redact(data.decode(errors="surrogateescape")).encode(errors="surrogateescape")
            write_file(self._folder.launch.kept_copy(FOLDER) / name, masked)


def git_tags(folder: Path) -> dict[str, str]:
    """Under MLflow's own names, so that its UI shows them. Empty if the folder is in no repository."""
    command = ["git", "--no-optional-locks", "status", "--porcelain=v2", "--branch", "--untracked-files=no"]
    try:
        status = subprocess.run(command, cwd=folder, capture_output=True, check=True, timeout=_GIT_TIMEOUT_S)
    except (OSError, subprocess.SubprocessError):
        return {}
    lines = status.stdout.decode(errors="replace").splitlines()
    branch = dict(line.split(" ", 2)[1:] for line in lines if line.startswith("# branch."))
    if branch["branch.oid"] == "(initial)":
        return {}
    return {
        "mlflow.source.git.commit": branch["branch.oid"],
        "mlflow.source.git.branch": branch["branch.head"],
        "mlflow.source.git.dirty": str(any(not line.startswith("#") for line in lines)).lower(),
    }
