"""Calls a function in a process where libtpu can be loaded safely, and leaves nothing of that process behind."""

import json
import os
import signal
import site
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tpu_ray.core.errors import Cause, Diagnosis, GangError, InputError
from tpu_ray.core.redaction import remember_env
from tpu_ray.core.settings import setting
from tpu_ray.runtime import serialization

COMPILE_TIMEOUT_S = 900.0
"""For one compile, with its imports and tracing."""

_OUTPUT_TAIL_BYTES = 4000


def child_environment(env: Mapping[str, str], folder: Path) -> dict[str, str]:
    """The caller's variables and `env`, under settings that neither can change."""
    # On a TPU host these describe that host, not the slice that we compile for.
    inherited = {
        name: value
        for name, value in os.environ.items()
        if name == "TPU_LIBRARY_PATH" or not name.startswith(("TPU_", "MEGASCALE_"))
    }
    return {
        **inherited,
        **env,
        "JAX_PLATFORMS": "cpu",
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
        "TPU_SKIP_MDS_QUERY": "1",
        # libtpu wants to know what host it is on. Any will do: each compile names its own target.
        "TPU_ACCELERATOR_TYPE": "v4-8",
        "TPU_WORKER_ID": "0",
        "TPU_WORKER_HOSTNAMES": "localhost",
        # No chip is opened, so the lock file that guards the chips is not ours to take.
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
        "TPU_LOG_DIR": str(folder),
    }


def call_in_child(
    module: str,
    function: str,
    *arguments: Any,
    python: str | None = None,
    env: Mapping[str, str] | None = None,
    timeout_s: float = COMPILE_TIMEOUT_S,
) -> Any:
    """Arguments go by cloudpickle. The result comes back as JSON, so reading it can't import a framework."""
    try:
        pickled = serialization.dumps(arguments)
    except Exception as error:
        raise InputError(f"The workload can't be sent to the compiler's process: {error}") from error
    remember_env(env or {})
    with tempfile.TemporaryDirectory(prefix="tpu-ray-fit-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        request = {"module": module, "function": function, "sys_path": _path_for(python)}
        (folder / "request.json").write_text(json.dumps(request))
        (folder / "arguments.pickle").write_bytes(pickled)
        status = _run(python or sys.executable, folder, child_environment(env or {}, folder), timeout_s)
        if status != 0 or not (folder / "answer.json").exists():
            raise GangError(_no_answer(status, timeout_s, _tail(folder / "output.log")))
        answer = json.loads((folder / "answer.json").read_text())
    if "bad_input" in answer:
        raise InputError(answer["bad_input"])
    if "raised" in answer:
        fix = "Correct what the traceback points to. init and step are traced from shapes: their arrays hold no values."
        raise GangError(Diagnosis(Cause.USER_ERROR, answer["raised"], fix, evidence=answer["traceback"]))
    return answer["value"]


def _path_for(python: str | None) -> list[str]:
    """Another Python gets the user's folders, but keeps to its own installed packages."""
    path = [os.path.abspath(entry) for entry in sys.path]
    if python in (None, sys.executable):
        return path
    installed = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return [entry for entry in path if not any(Path(entry).is_relative_to(root) for root in installed)]


def _run(python: str, folder: Path, env: Mapping[str, str], timeout_s: float) -> int | None:
    """The exit status, or None once the time is up."""
    command = [python, "-P", "-u", str(Path(__file__).with_name("child.py")), str(folder)]
    with (folder / "output.log").open("wb") as output:
        try:
            child = subprocess.Popen(
                command, env=env, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True
            )
        except OSError as error:
            raise InputError(f"Can't run the Python {python!r}: {error.strerror}.") from error
    with child:
        try:
            return child.wait(timeout_s)
        except subprocess.TimeoutExpired:
            return None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(child.pid, signal.SIGKILL)


def _tail(file: Path) -> str:
    with file.open("rb") as output:
        output.seek(max(0, file.stat().st_size - _OUTPUT_TAIL_BYTES))
        return output.read().decode(errors="replace")


def _no_answer(status: int | None, timeout_s: float, output: str) -> Diagnosis:
    if status is None:
        summary = f"The compiler's process had not answered after {timeout_s:g} s."
        fix = f"Scan the model's layers so that it compiles faster, or raise {setting('the timeout slow_phase_s')}."
        return Diagnosis(Cause.HOST_STALLED, summary, fix, evidence=output)
    if status == -signal.SIGKILL:
        summary = "The compiler's process was killed, most likely for lack of memory on this machine."
        fix = "Create the model's arrays in `init`, where they are only traced, or use a machine with more memory."
        return Diagnosis(Cause.HOST_MEMORY_EXHAUSTED, summary, fix, evidence=output, alternatives=[Cause.HOST_CRASHED])
    how = f"signal {-status} ({signal.strsignal(-status)})" if status < 0 else f"exit status {status}"
    fix = 'Read its last output above. If jax and libtpu don\'t match, run: pip install ".[fit]"'
    return Diagnosis(Cause.HOST_CRASHED, f"The compiler's process ended with {how}.", fix, evidence=output)
