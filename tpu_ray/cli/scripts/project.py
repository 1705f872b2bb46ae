"""Which files of a project travel, and which stay behind and why."""

import os
import subprocess
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pathspec import GitIgnoreSpec

_BUILT = {"__pycache__", "node_modules"}
_RESULTS = {"outputs", "multirun", "mlruns", "mlartifacts", "mlflow.db"}
_GIT_TIMEOUT_S = 10
# Far more than can be shipped, so that a project's code is found even beside its data.
_MAX_SEEN = 200_000


@dataclass
class Listing:
    """What a walk through a folder has found."""

    files: set[Path] = field(default_factory=set)
    left_out: defaultdict[str, list[Path]] = field(default_factory=lambda: defaultdict(list))
    """By reason."""


def git_root(folder: Path) -> Path | None:
    """A home folder that is kept in git is no project."""
    found = next((own for own in (folder, *folder.parents) if (own / ".git").exists()), None)
    return None if found is None or Path.home().resolve().is_relative_to(found) else found


def list_files(root: Path, *, as_project: bool) -> Listing:
    """In a project, .gitignore applies too, and a link may not lead out of it."""
    listing, rules = Listing(), _IgnoreRules(root)
    for parent, folders, names in os.walk(root):
        kept = set()
        for path in sorted(Path(parent, name) for name in (*folders, *names)):
            if reason := _why_not(path, root if as_project else None, rules):
                listing.left_out[reason] += [path] * (path.name not in (".git", "__pycache__"))
            else:
                kept.add(path.name)
        folders[:] = sorted(kept.intersection(folders))
        listing.files.update(Path(parent, name) for name in kept.intersection(names))
        if len(listing.files) > _MAX_SEEN:
            break
    return listing


def _why_not(path: Path, project: Path | None, rules: "_IgnoreRules") -> str | None:
    if path.name.startswith("."):
        return "hidden"
    if path.name in _BUILT or os.path.exists(path / "pyvenv.cfg"):
        return "installed"
    if path.name in _RESULTS:
        return "results"
    if rules.matches(path, ".rayignore") or (project and rules.git_ignores(path)):
        return "ignored"
    if path.is_symlink() and (not os.path.isfile(path) or (project and not path.resolve().is_relative_to(project))):
        return "links"
    if project and not os.access(path, os.R_OK):
        return "unreadable"
    return None if os.path.isfile(path) or os.path.isdir(path) else "no files"


class _IgnoreRules:
    """Those of .rayignore, and those of .gitignore for what git does not track."""

    def __init__(self, root: Path) -> None:
        self._root, self._top = root, git_root(root) or root
        self._specs: dict[Path, GitIgnoreSpec | None] = {}

    @cached_property
    def _tracked(self) -> set[Path]:
        """With their folders."""
        root, tracked = self._root, set[Path]()
        with suppress(OSError, subprocess.SubprocessError):
            listed = subprocess.run(["git", "ls-files", "-z"], cwd=root, capture_output=True, timeout=_GIT_TIMEOUT_S)
            for path in (root / os.fsdecode(name) for name in listed.stdout.split(b"\0") if name):
                tracked.update((path, *path.parents))
        return tracked

    def git_ignores(self, path: Path) -> bool:
        return path not in self._tracked and self.matches(path, ".gitignore")

    def matches(self, path: Path, name: str) -> bool:
        """The nearest file that has a rule for it decides."""
        for folder in path.parents[: len(path.relative_to(self._top).parts)]:
            if spec := self._spec(folder / name):
                verdict = spec.check_file(f"{path.relative_to(folder)}{'/' * os.path.isdir(path)}").include
                if verdict is not None:
                    return verdict
        return False

    def _spec(self, file: Path) -> GitIgnoreSpec | None:
        if file not in self._specs:
            self._specs[file] = None
            with suppress(OSError):
                self._specs[file] = GitIgnoreSpec.from_lines(file.read_text("utf-8-sig", "replace").splitlines())
        return self._specs[file]
