"""The compiler's process. Run as a script: until it has taken on the caller's sys.path, it imports nothing of ours."""

import json
import os
import pickle
import shutil
import signal
import sys
import traceback
from importlib import import_module
from pathlib import Path
from typing import Any


def _end_with_caller(folder: Path) -> None:
    """The caller holds our stdin open. A process watches it, since a thread could be kept waiting for the GIL."""
    compiler = os.getpid()
    if os.fork():
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        return
    try:
        os.read(0, 1)
        if os.getppid() == compiler:
            os.kill(compiler, signal.SIGKILL)
        shutil.rmtree(folder, ignore_errors=True)
    finally:
        os.killpg(0, signal.SIGKILL)


def _answer(folder: Path) -> dict[str, Any]:
    request = json.loads((folder / "request.json").read_text())
    sys.path[:] = dict.fromkeys([*request["sys_path"], *sys.path])
    try:
        from tpu_ray.core.errors import InputError

        function = getattr(import_module(request["module"]), request["function"])
    except ImportError as error:
        extra = "torch" if error.name == "torch" else "fit"
        return {"bad_input": f'{sys.executable} cannot predict memory: {error}. There, run: pip install ".[{extra}]"'}
    try:
        return {"value": function(*pickle.loads((folder / "arguments.pickle").read_bytes()))}
    except InputError as error:
        return {"bad_input": str(error)}
    except (Exception, SystemExit) as error:
        headline = f"{type(error).__name__}: {error}".splitlines()[0]
        return {"raised": headline, "traceback": traceback.format_exc()}


def main() -> None:
    folder = Path(sys.argv[1])
    _end_with_caller(folder)
    (folder / "answer.json").write_text(json.dumps(_answer(folder)))
    # A data loader's threads must not keep the caller waiting.
    os._exit(0)


if __name__ == "__main__":
    main()
