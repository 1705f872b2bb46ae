"""What only a runtime itself can tell while its call is running. A thread answers the actor, if it gets the GIL."""

import pickle
import signal
import socket
import threading
from contextlib import suppress

from tpu_ray.core.messages import Inside
from tpu_ray.runtime.context import Runtime


def answer_inquiries(descriptor: int, runtime: Runtime) -> None:
    actor = socket.socket(fileno=descriptor)
    actor.set_inheritable(False)

    def answer() -> None:
        with suppress(OSError):
            while question := actor.recv(64):
                actor.send(question + pickle.dumps(look_inside(runtime)))

    threading.Thread(target=answer, name="tpu-ray-inquiries", daemon=True).start()


def look_inside(runtime: Runtime) -> Inside:
    framework, has_handler = runtime.framework, callable(signal.getsignal(signal.SIGTERM))
    if framework is None or not framework.has_started_devices():
        return Inside(has_handler, runtime.process_index)
    with suppress(Exception):  # The user's code goes on meanwhile, and may delete what is looked at.
        runtime.process_index = framework.process_index()
        expects_sigterm = has_handler or framework.expects_sigterm()
        return Inside(expects_sigterm, runtime.process_index, framework.awaits_peers(runtime.is_idle))
    return Inside(process_index=runtime.process_index)
