"""Processes that keep their state from call to call, forked from one that has done the slow imports for them all."""

import multiprocessing
import os
import signal
import traceback
from contextlib import contextmanager, suppress
from importlib import import_module

_CALL_TIMEOUT_S = 300


class WorkerDied(Exception):
    pass


class Workers:
    def __init__(self, pipes):
        self._pipes = pipes

    def __getitem__(self, some):
        return Workers(self._pipes[some])

    def __call__(self, function, *args):
        """Calls the function in all of them at once, and returns their results."""
        return self.each(function, [args] * len(self._pipes))

    def each(self, function, arguments):
        """The same, with a tuple of arguments for each."""
        for pipe, args in zip(self._pipes, arguments, strict=True):
            pipe.send((function, args))
        answers = [_answer(pipe) for pipe in self._pipes]
        for error, _ in answers:
            if error:
                raise error
        return [result for _, result in answers]


@contextmanager
def forked_workers(count, modules, env=None):
    """`env` is set before the modules are imported. None of them may start a backend."""
    ours, theirs = zip(*(multiprocessing.Pipe() for _ in range(count)), strict=True)
    parent = multiprocessing.get_context("spawn").Process(target=_import_and_fork, args=(theirs, modules, env or {}))
    parent.start()
    for pipe in theirs:
        pipe.close()
    try:
        yield Workers(ours)
    finally:
        parent.kill()
        with suppress(ProcessLookupError):
            os.killpg(parent.pid, signal.SIGKILL)
        parent.join()
        for pipe in ours:
            pipe.close()


def _answer(pipe):
    if not pipe.poll(_CALL_TIMEOUT_S):
        pipe.close()  # A late answer must not pass for that of the next call.
        raise TimeoutError(f"A worker has not answered in {_CALL_TIMEOUT_S} s.")
    try:
        return pipe.recv()
    except (EOFError, ConnectionResetError):
        return WorkerDied(), None


def _import_and_fork(pipes, modules, env):
    os.setsid()
    os.environ.update(env)
    for name in modules:
        import_module(name)
    for index, pipe in enumerate(pipes):
        if os.fork() == 0:
            try:
                # A pipe shows that its worker has died only if nobody else holds that end.
                for other in pipes[index + 1 :]:
                    other.close()
                _serve(pipe)
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(0)
        pipe.close()
    for _ in pipes:
        os.wait()


def _serve(pipe):
    with suppress(EOFError):
        while True:
            function, args = pipe.recv()
            try:
                answer = None, function(*args)
            except Exception as error:
                error.add_note(traceback.format_exc())
                answer = error, None
            pipe.send(answer)
