"""The files that a script takes along to the hosts."""

import ast
import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tpu_ray.core.errors import InputError
from tpu_ray.core.text import size
from tpu_ray.core.transfer import Chunk, File, read, split
from tpu_ray.runtime.script import Program

MAX_BYTES = 256 * 2**20
MAX_FILES = 20_000
_LEFT_BEHIND = {"__pycache__", "node_modules", "outputs", "multirun", "mlruns", "mlartifacts", "mlflow.db"}


@dataclass(frozen=True)
class Bundle:
    """A program with the files that travel with it."""

    program: Program
    files: list[File]
    chunks: list[Chunk]
    """Their content when the command began, which is also what hosts get after a move."""
    imports: frozenset[str]
    """Top-level modules that the program imports, itself or through its own modules."""


def bundle_program(program: Program) -> Bundle:
    """Paths stay as they are below the current folder, so that relative ones in the arguments keep working."""
    root = Path.cwd()
    if program.form == "file":
        script = Path(program.target).expanduser().resolve()
        if not script.is_file():
            raise InputError(f"There is no script at {program.target}.")
        root = root if script.is_relative_to(root) else script.parent
        program = replace(program, target=str(script.relative_to(root)))
        files = sorted({script, *_files_in(script.parent)})
        imports = _imports(_parse(script.read_bytes(), program.target), script.parent)
    elif program.form == "-m":
        top = program.target.partition(".")[0]
        is_local = (root / top).is_dir() or (root / f"{top}.py").is_file()
        files = list(_files_in(root)) if is_local else []
        imports = _imports(ast.Import([ast.alias(top)]), root)
    else:
        files, imports = [], _imports(_parse(program.target, "<string>"), root)
    shipped = [File.at(path, root) for path in files]
    return Bundle(program, shipped, _content(shipped), frozenset(imports))


def _files_in(folder: Path) -> Iterator[Path]:
    count = 0
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if _travels(name) and not Path(parent, name, "pyvenv.cfg").exists()]
        for path in (Path(parent, name) for name in filter(_travels, names)):
            if (count := count + 1) > MAX_FILES:
                raise InputError(f"{folder} has over {MAX_FILES:,} files to ship. Give the script a folder of its own.")
            if path.is_file():
                yield path


def _travels(name: str) -> bool:
    return not name.startswith(".") and name not in _LEFT_BEHIND


def _content(files: list[File]) -> list[Chunk]:
    if (total := sum(file.num_bytes for file in files)) > MAX_BYTES:
        largest = max(files, key=lambda file: file.num_bytes)
        raise InputError(
            f"The script's folder holds {size(total)}, and at most {size(MAX_BYTES)} is shipped. The largest file "
            f"is {largest.path}. Keep data in gs:// or on a mount, and give the script a folder of its own."
        )
    try:
        return [read(chunk) for chunk in split(files)]
    except OSError as error:
        raise InputError(f"Can't ship {error.filename or 'the folder'}: {error.strerror or error}.") from None


def _parse(source: str | bytes, name: str) -> ast.AST:
    try:
        return ast.parse(source, name)
    except (SyntaxError, ValueError) as error:
        raise InputError(f"{name} is not valid Python {sys.version_info[0]}.{sys.version_info[1]}: {error}") from None


def _imports(tree: ast.AST, folder: Path) -> set[str]:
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
                for own in (folder / f"{top}.py", *(folder / top).rglob("*.py")):
                    with suppress(OSError, SyntaxError, ValueError):
                        trees.append(ast.parse(own.read_bytes()))
    return found
