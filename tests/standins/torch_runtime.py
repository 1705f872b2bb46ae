"""Runs each function in a fresh fork of a process that has imported torch_xla, as a host's fork server does."""

import os
import pickle
import subprocess
import sys
import traceback
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import cloudpickle

from tpu_ray.frameworks.torch_xla.framework import TorchXla
from tpu_ray.runtime import serialization
from tpu_ray.runtime.imports import load_libpython


@contextmanager
def forking_torch_xla():
    env = os.environ | {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": "4"}
    command, root = [sys.executable, "-m", __name__], Path(__file__).parents[2]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=env, cwd=root) as server:

        def run(function):
            pickle.dump(cloudpickle.dumps(function), server.stdin)
            server.stdin.flush()
            failure, result = pickle.load(server.stdout)
            assert not failure, failure
            return result

        yield run


def _serve():
    answers = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    load_libpython()
    for name in TorchXla.modules:
        import_module(name)
    while sys.stdin.buffer.peek(1):
        request = pickle.load(sys.stdin.buffer)
        if (pid := os.fork()) == 0:
            try:
                answers.write(serialization.dumps((None, pickle.loads(request)())))
            except BaseException:
                answers.write(pickle.dumps((traceback.format_exc(), None)))
            os._exit(0)
        if status := os.waitpid(pid, 0)[1]:
            answers.write(pickle.dumps((f"the fork ended with status {status}", None)))


if __name__ == "__main__":
    _serve()
