"""One device of host 1 raises or dies, and the host's others wait for it. Host 0 would go on for ever."""

import os
import signal
import sys
import threading
from pathlib import Path

import torch_xla.core.xla_model as xm
import torch_xla.distributed.xla_multiprocessing as xmp

import tpu_ray


def work(index, how, pids):
    (pids / str(os.getpid())).touch()
    if tpu_ray.current_host().rank == 0:
        threading.Event().wait()
    while len(list(pids.iterdir())) < 2:
        threading.Event().wait(0.05)
    if index == 2 and how == "raise":
        raise ValueError("a bad batch")
    if index == 2:
        os.kill(os.getpid(), signal.SIGKILL)
    xm.rendezvous("the end")


if __name__ == "__main__":
    xmp.spawn(work, args=(sys.argv[1], Path(sys.argv[2])), start_method="fork")
