"""A runtime's life: take a call, run it, reply."""

import atexit
import ctypes
import faulthandler
import gc
import importlib
import os
import pickle
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from tpu_ray import frameworks
from tpu_ray.core import transfer
from tpu_ray.core.errors import Cause, Diagnosis, GangError
from tpu_ray.core.messages import EXIT, Call, Devices, Raised, Reply
from tpu_ray.core.settings import use_spellings
from tpu_ray.frameworks.protocol import RuntimeConfig
from tpu_ray.runtime import context, serialization
from tpu_ray.runtime.channel import Channel, ProgressSlot
from tpu_ray.runtime.children import adopt_children
from tpu_ray.runtime.imports import when_imported
from tpu_ray.runtime.inquiry import answer_inquiries
from tpu_ray.runtime.progress import ProgressReporter
from tpu_ray.runtime.stacks import show_stack_on_request

# When the actor dies, however it dies, its end of the alive_pipe closes and the whole process group is killed.
_KILL_WITH_ACTOR = "exec 3<&0; (trap '' HUP INT TERM; read _ <&3; kill -s KILL 0) >/dev/null 2>&1 &"
_OUR_FRAMES = (str(Path(__file__).parent), "<frozen runpy>")


class Finished(BaseException):
    """Ends the runtime as a script ends: after its threads and exit handlers."""


def serve(
    config: RuntimeConfig,
    channel_descriptor: int,
    alive_pipe: int,
    inquiries: int,
    inlet: int,
    outlet: int,
    *snapshots: int,
) -> None:
    os.setsid()
    for descriptor in snapshots:
        os.set_inheritable(descriptor, False)
    subprocess.run(["/bin/sh", "-c", _KILL_WITH_ACTOR], stdin=alive_pipe, check=True)
    os.close(alive_pipe)
    config.set_variables(config.fresh_variables)
    use_spellings(config.spellings)
    when_imported("ray", _forbid_ray_init)

    channel = Channel(channel_descriptor)
    progress = ProgressReporter(channel.send, ProgressSlot(inlet, outlet).put, isolated=config.isolated)
    framework = frameworks.framework_class(config.framework)(config, progress) if config.framework else None
    code_folder = Path(tempfile.gettempdir(), "code")
    code_folder.mkdir(exist_ok=True)
    sys.path.insert(0, str(code_folder))
    runtime = context.Runtime(config, framework, channel, progress, code_folder, snapshots)
    context.activate(runtime)
    answer_inquiries(inquiries, runtime)
    show_stack_on_request(code_folder.parent)
    if framework:
        os.register_at_fork(after_in_parent=lambda: progress.show_fork() if framework.has_started_devices() else None)
    progress.announce()
    try:
        while fields := channel.receive():
            if fields == EXIT:
                _exit(runtime)
            call = Call(*fields)
            channel.send(tuple(Reply(call.number, run_call(runtime, call))))
    except Finished:
        return
    os._exit(0)


def _exit(runtime: context.Runtime) -> None:
    """Runs Python's exit handlers and then C's, which is where the frameworks close the chips.

    What the calls have left running was never told to end. Python would wait for it, or abort on meeting it.
    """
    threading.excepthook = lambda _: None
    if multiprocessing := sys.modules.get("multiprocessing"):
        for child in multiprocessing.active_children():
            child.kill()
    runtime.objects.clear()
    atexit._run_exitfuncs()
    gc.collect()
    faulthandler.disable()
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    ctypes.PyDLL(None).exit(0)  # It keeps the GIL, so no other thread runs Python meanwhile.


def start_framework() -> Devices | None:
    """The first call on every runtime."""
    runtime = context.this_runtime()
    if runtime.framework is None:
        return None
    if runtime.config.for_script:
        if runtime.framework.scripts_start_children:
            adopt_children(runtime)
        runtime.framework.start_on_import(when_imported)
        return None
    return runtime.framework.start()


def write_code(chunk: transfer.Chunk) -> None:
    """Takes in some of the user's local modules."""
    folder = context.this_runtime().code_folder
    for part in chunk:
        path = folder / part.file.name
        if path.is_file():
            # After a restart most are here already, and keep their bytecode.
            if part.length == part.file.num_bytes and path.read_bytes() == part.data:
                continue
            # Python takes a file of the same size, written in the same second, for unchanged.
            for compiled in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):
                compiled.unlink()
        transfer.write(folder, [part])
    importlib.invalidate_caches()


def run_call(runtime: context.Runtime, call: Call) -> bytes | Raised:
    runtime.call_number, runtime.attachments = call.number, call.payloads[1:]
    runtime.is_idle = False
    try:
        for key in call.released:
            runtime.objects.pop(key, None)
        function, args, kwargs = pickle.loads(call.payloads[0])
        return serialization.dumps(function(*args, **kwargs))
    except Finished:
        raise
    except BaseException as error:
        return _describe(error)
    finally:
        runtime.attachments, runtime.is_idle = [], True


def _describe(error: BaseException) -> Raised:
    frames = error.__traceback__
    while frames and frames.tb_next and frames.tb_frame.f_code.co_filename.startswith(_OUR_FRAMES):
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    message = f"{type(error).__name__}: {error}"
    return Raised(message, text, error.diagnosis if isinstance(error, GangError) else None)


def _forbid_ray_init(ray: ModuleType) -> None:
    """`ray.get` and the like call `ray.init` by themselves, so this covers them too."""

    def refuse(*args: Any, **kwargs: Any) -> None:
        raise GangError(
            Diagnosis(
                Cause.UNSUPPORTED_CALL,
                "Ray was used inside a gang call, but a runtime is not a Ray worker",
                "Use Ray on the driver. An ObjectRef that is passed to gang.run arrives as its value.",
                evidence="".join(traceback.format_stack(limit=6)[:-1]),
            )
        )

    ray.init = refuse  # type: ignore[attr-defined]
