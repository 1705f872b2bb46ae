"""Runs a script in a runtime as `python` would."""

import builtins
import os
import runpy
import sys
import types
from dataclasses import dataclass
from typing import Literal, NoReturn

from tpu_ray.runtime.context import this_runtime
from tpu_ray.runtime.main import Finished


@dataclass(frozen=True)
class Program:
    """What `python` would be given on its command line."""

    form: Literal["file", "-m", "-c"]
    target: str
    """A path below the working folder, a module's name, or code."""
    arguments: tuple[str, ...]


def run_program(program: Program, working_folder: str) -> NoReturn:
    os.chdir(working_folder)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=builtins)
    sys.argv = [program.target if program.form == "file" else program.form, *program.arguments]
    try:
        _execute(program, main)
    except SystemExit as ending:
        if ending.code not in (None, 0):
            raise
    this_runtime().progress.end()
    raise Finished


def _execute(program: Program, main: types.ModuleType) -> None:
    if program.form == "-m":
        sys.path.insert(0, os.getcwd())
        runpy.run_module(program.target, run_name="__main__", alter_sys=True)
    elif program.form == "-c":
        sys.path.insert(0, "")
        exec(compile(program.target, "<string>", "exec", dont_inherit=True), vars(main))
    else:
        main.__file__ = os.path.abspath(program.target)
        sys.path.insert(0, os.path.dirname(main.__file__))
        with open(main.__file__, "rb") as file:
            code = compile(file.read(), main.__file__, "exec", dont_inherit=True)
        exec(code, vars(main))
