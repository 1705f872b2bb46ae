"""Runs a script in a runtime as `python` would."""

import builtins
import os
import runpy
import sys
import time
import types
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from tpu_ray.runtime.children import OnArrival
from tpu_ray.runtime.context import this_runtime
from tpu_ray.runtime.inquiry import look_inside
from tpu_ray.runtime.main import Finished
from tpu_ray.runtime.replicas import replica_builtins, share_signals

_POLL_S = 0.1


@dataclass(frozen=True)
class Program:
    """What `python` would be given on its command line."""

    form: Literal["file", "-m", "-c"]
    target: str
    """A path from the working folder, a module's name, or code."""
    arguments: tuple[str, ...]
    folder: str = "."
    """The working folder, below the one that was shipped."""
    launch: bool = False
    """It runs once for each device, in the framework's own launcher."""


def run_program(program: Program, shipped: str) -> NoReturn:
    os.makedirs(working_folder := os.path.join(shipped, program.folder), exist_ok=True)
    os.chdir(working_folder)
    os.environ["PWD"] = os.getcwd()
    sys.argv = [program.target if program.form == "file" else program.form, *program.arguments]
    runtime, main = this_runtime(), _new_main(builtins)
    if program.launch and runtime.framework:
        # A launcher's child unpickles its arguments on its main thread.
        runtime.framework.launch(_run_replica, program, OnArrival(share_signals))
    else:
        _run(program, main)
    runtime.is_idle = True
    runtime.progress.end()
    # Once it exits, nobody can ask whether its devices are still working through its steps.
    while runtime.config.num_hosts > 1 and look_inside(runtime).awaits_peers:
        time.sleep(_POLL_S)
    raise Finished


def _run_replica(program: Program, _: None) -> None:
    _run(program, _new_main(replica_builtins()))


def _new_main(own_builtins: Any) -> types.ModuleType:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(__builtins__=own_builtins)
    return main


def _run(program: Program, main: types.ModuleType) -> None:
    try:
        _execute(program, main)
    except SystemExit as ending:
        if ending.code not in (None, 0):
            raise


def _execute(program: Program, main: types.ModuleType) -> None:
    if program.form == "-m":
        sys.path.insert(0, os.getcwd())
        runpy.run_module(program.target, {"__builtins__": main.__builtins__}, run_name="__main__", alter_sys=True)
    elif program.form == "-c":
        sys.path.insert(0, "")
        exec(compile(program.target, "<string>", "exec", dont_inherit=True), vars(main))
    else:
        main.__file__ = os.path.abspath(program.target)
        sys.path.insert(0, os.path.dirname(main.__file__))
        with open(main.__file__, "rb") as file:
            code = compile(file.read(), main.__file__, "exec", dont_inherit=True)
        exec(code, vars(main))
