"""Imports once, then forks a runtime whenever the actor asks. It never touches a device itself."""

import gc
import os
import pickle
import signal
import socket
import tempfile
import warnings
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from tpu_ray import frameworks
from tpu_ray.frameworks.protocol import RuntimeConfig
from tpu_ray.runtime.imports import load_libpython
from tpu_ray.runtime.main import serve
from tpu_ray.runtime.stacks import show_stack_on_signal

_MAX_REQUEST = 2**20
_MAX_DESCRIPTORS = 16


def _prepare(config: RuntimeConfig) -> None:
    config.set_variables(config.fresh_variables)
    if config.framework:
        config.set_variables(frameworks.framework_class(config.framework).variables(config))
        load_libpython()


def _preload(config: RuntimeConfig) -> None:
    """Before each fork, since a gang that has begun to train asks for more."""
    # Imports make little garbage, and looking for it takes a sixth of their time.
    gc.disable()
    for name in config.preload:
        # The runtime meets the same error when it needs the module, and can report it.
        with suppress(ImportError):
            import_module(name)
    gc.freeze()
    gc.enable()


def main(control_descriptor: int) -> None:
    # Ray blocks SIGINT in all its processes, and the mask is inherited.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    control = socket.socket(fileno=control_descriptor)
    first: RuntimeConfig | None = None
    while True:
        request, descriptors, _, _ = socket.recv_fds(control, _MAX_REQUEST, _MAX_DESCRIPTORS)
        if not request:
            os._exit(0)
        config: RuntimeConfig = pickle.loads(request)
        if first is None:
            show_stack_on_signal(Path(tempfile.gettempdir()))
            _prepare(config)
            first = config
        # A gang that is left with one slice must not look for the others.
        for name in first.fresh_variables.keys() - config.fresh_variables.keys() - config.user_variables:
            os.environ.pop(name, None)
        _preload(config)
        with warnings.catch_warnings(action="ignore"):  # OpenBLAS ends its threads here; OpenMP has none yet.
            pid = os.fork()
        if pid == 0:
            control.close()
            serve(config, *descriptors)
            return
        for descriptor in descriptors:
            os.close(descriptor)
        control.send(str(pid).encode())
        control.send(str(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])).encode())
