"""Has a process write its threads' stacks when the actor asks, which needs no right to trace it."""

import faulthandler
import os
import signal
import threading
from contextlib import suppress
from pathlib import Path

# Not SIGUSR1 or SIGUSR2, which users' own code may want.
STACK_SIGNAL = signal.SIGRTMIN + 4
STACK_FILE = "stack.txt"


def request_pipe(folder: Path, pid: int) -> Path:
    return folder / f"stack-{pid}.fifo"


def _open(folder: Path) -> int:
    return os.open(folder / STACK_FILE, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)


def show_stack_on_signal(folder: Path) -> None:
    """For when native code holds the GIL. The handler does without it, and so can crash while Python code runs."""
    faulthandler.register(STACK_SIGNAL, _open(folder))
    faulthandler.enable(all_threads=False)


def show_stack_on_request(folder: Path) -> None:
    """The safe way: a thread that has the GIL answers each byte in a pipe. Forked children get their own."""
    stacks = _open(folder)

    def answer() -> None:
        pipe = request_pipe(folder, os.getpid())
        with suppress(OSError):
            pipe.unlink(missing_ok=True)
            os.mkfifo(pipe, 0o600)
            requests = os.open(pipe, os.O_RDWR)
            while os.read(requests, 64):
                faulthandler.dump_traceback(stacks)

    def start() -> None:
        threading.Thread(target=answer, name="tpu-ray-stacks", daemon=True).start()

    start()
    os.register_at_fork(after_in_child=start)
