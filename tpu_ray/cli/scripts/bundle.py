"""The files that a script takes along to the hosts."""

import ast
import os
import sys
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tpu_ray.cli.scripts.project import Listing, git_root, list_files
from tpu_ray.core.errors import InputError
from tpu_ray.core.text import size
from tpu_ray.core.transfer import Chunk, File, read, split
from tpu_ray.runtime.script import Program

MAX_BYTES = 256 * 2**20
MAX_FILES = 20_000
_NAMES_SHOWN = 3


@dataclass(frozen=True)
class Bundle:
    """A program with the files that travel with it."""

    program: Program
    files: list[File]
    chunks: list[Chunk]
    """Their content when the command began, which is also what hosts get after a move."""
    imports: frozenset[str]
    """Top-level modules that the program imports, itself or through its own modules."""
    note: str = ""
    """What is shipped, and what is not."""


def parse_program(words: list[str]) -> Program:
    match words:
        case ["-m" | "-c" as form, target, *arguments]:
            return Program("-m" if form == "-m" else "-c", target, tuple(arguments))
        case [script, *arguments] if not script.startswith("-"):
            return Program("file", script, tuple(arguments))
    raise InputError(f"{words[0].partition('=')[0]} is not an option here. Give a script, -m MODULE or -c CODE.")


def bundle_program(program: Program, working_dir: Path | None = None, max_bytes: int = MAX_BYTES) -> Bundle:
    """Paths stay as they are from the current folder, so that relative ones in the arguments keep working."""
    start, script = Path.cwd(), None
    if program.form == "file":
        script = Path(program.target).expanduser().resolve()
        if not script.is_file():
            raise InputError(f"There is no script at {program.target}.")
        own: Path | None = script.parent
        tree = _parse(script.read_bytes(), program.target)
    elif program.form == "-m":
        top = program.target.partition(".")[0]
        own = start if (start / top).is_dir() or (start / f"{top}.py").is_file() else None
        tree = ast.Import([ast.alias(top)])
    else:
        own, tree = None, _parse(program.target, "<string>")

    project = _project(working_dir, script) if working_dir else own and git_root(own)
    if not (reach := project or own):
        return Bundle(program, [], [], frozenset(_imports(tree, [start])))
    if not (project and start.is_relative_to(project)) and not (script and script.is_relative_to(start)):
        start = reach if working_dir else own or reach
    root = min(start, reach, key=lambda folder: len(folder.parts))
    paths, left_out, despite = _choose(None if working_dir else own, project, script, max_bytes)
    files = [File.at(path, root) for path in sorted(paths)]
    target = os.path.relpath(script, start) if script else program.target
    program = replace(program, target=target, folder=str(start.relative_to(root)))
    folders = [folder for folder in (own or start, *(own or start).parents) if folder.is_relative_to(reach)]
    return Bundle(
        program, files, _content(files), frozenset(_imports(tree, folders)), _note(reach, files, left_out, despite)
    )


def _project(working_dir: Path, script: Path | None) -> Path:
    project = working_dir.expanduser().resolve()
    if not project.is_dir():
        raise InputError(f"--working-dir names {working_dir}, which is no folder.")
    if script and not script.is_relative_to(project):
        raise InputError(f"{script} is not inside --working-dir, {project}.")
    return project


def _choose(
    own: Path | None, project: Path | None, script: Path | None, max_bytes: int
) -> tuple[set[Path], dict[str, list[Path]], list[Path]]:
    """The most that fits. A script may rely on ignored files beside it, so those go before the rest of its project."""
    beside = list_files(own, as_project=False) if own else Listing()
    whole = list_files(project, as_project=True) if project else beside
    choices = [whole.files]
    if own and project:
        code = {path for path in whole.files if path.suffix == ".py" or path.is_relative_to(own)}
        near = {path for path in code if path.is_relative_to(own)}
        choices = [whole.files | beside.files, code | beside.files, beside.files, whole.files, code, near]
    chosen = next((paths for paths in choices if _fits(paths, max_bytes)), choices[-1]) | (
        {script} if script else set()
    )
    if not _fits(chosen, max_bytes):
        raise InputError(_too_much(chosen, own or project, max_bytes))
    reached = chosen.union(*(path.parents for path in chosen))
    left_out = {**whole.left_out, "over the limit": sorted(whole.files - chosen)}
    left_out = {reason: [path for path in paths if path not in reached] for reason, paths in left_out.items()}
    return chosen, left_out, [path for path in whole.left_out["ignored"] if path in reached and path != script]


def _fits(paths: set[Path], max_bytes: int) -> bool:
    return len(paths) <= MAX_FILES and sum(path.stat().st_size for path in paths) <= max_bytes


def _too_much(paths: set[Path], folder: Path | None, max_bytes: int) -> str:
    fix = (
        "Keep data in gs:// or on a mount, and give the script a folder of its own, or a .rayignore and --working-dir."
    )
    if len(paths) > MAX_FILES:
        return f"{folder} has over {MAX_FILES:,} files to ship. {fix}"
    sizes = {path: path.stat().st_size for path in paths}
    held, largest = size(sum(sizes.values())), max(sizes, key=sizes.__getitem__)
    return f"{folder} holds {held}, and at most {size(max_bytes)} is shipped. The largest file is {largest}. {fix}"


def _note(folder: Path, files: list[File], left_out: dict[str, list[Path]], despite: list[Path]) -> str:
    def some(paths: list[Path]) -> str:
        names = ", ".join(str(path.relative_to(folder)) for path in paths[:_NAMES_SHOWN])
        return names + f" and {len(paths) - _NAMES_SHOWN} more" * (len(paths) > _NAMES_SHOWN)

    shipped = f"Shipping {folder}: {len(files)} file{'s' * (len(files) != 1)}, {size(sum(f.num_bytes for f in files))}"
    reasons = "; ".join(f"{some(paths)} ({reason})" for reason, paths in left_out.items() if paths)
    ignored = f". Git ignores {some(despite)}, but what lies beside the script travels unless you give --working-dir"
    return shipped + f". Left out: {reasons}" * bool(reasons) + ignored * bool(despite)


def _content(files: list[File]) -> list[Chunk]:
    try:
        return [read(chunk) for chunk in split(files)]
    except OSError as error:
        raise InputError(f"Can't ship {error.filename or 'the folder'}: {error.strerror or error}.") from None


def _parse(source: str | bytes, name: str) -> ast.AST:
    try:
        return ast.parse(source, name)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{name} is not valid Python {sys.version_info[0]}.{sys.version_info[1]}: {error}") from None


def _imports(tree: ast.AST, folders: list[Path]) -> set[str]:
    found: set[str] = set()
    trees = [tree]
    while trees:
        for node in ast.walk(trees.pop()):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names = [node.module]
            for top in {name.partition(".")[0] for name in names} - found:
                found.add(top)
                if top == "tpu_ray":
                    continue  # In a clone it lies beside the script, and it imports every framework.
                # Further up, a folder named jax or torch more likely holds other scripts.
                modules = (
                    own / top
                    for own in folders
                    if any(map(os.path.isfile, (own / f"{top}.py", own / top / "__init__.py")))
                )
                nearest = folders[0] / top if (folders[0] / top).is_dir() else next(modules, None)
                for own in (nearest.with_suffix(".py"), *nearest.rglob("*.py")) if nearest else ():
                    with suppress(OSError, SyntaxError, ValueError):
                        trees.append(ast.parse(own.read_bytes()))
    return found
