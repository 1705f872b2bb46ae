"""Emulated pods in processes of their own, so that many tests and commands can share one."""

import os
import subprocess
import sys
from contextlib import contextmanager

import psutil

_KEEP_UP = """
import sys, tpu_ray
with tpu_ray.emulate(sys.argv[1], int(sys.argv[2]), dashboard=False) as pod:
    print("address", pod.address, flush=True)
    sys.stdin.read()
"""
# Halves what an idle node costs. The tests of metrics have pods of their own.
_LESS_BOOKKEEPING = {
    "RAY_enable_metrics_collection": "0",
    "REPORTER_UPDATE_INTERVAL_MS": "600000",
    "RAY_LOG_MONITOR_MAX_OPEN_FILES": "60",
}


@contextmanager
def pod_in_background(name, num_slices=1):
    command = [sys.executable, "-c", _KEEP_UP, name, str(num_slices)]
    env, pipe = os.environ | _LESS_BOOKKEEPING, subprocess.PIPE
    with subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True) as owner:
        try:
            yield next(line.split()[1] for line in owner.stdout if line.startswith("address"))
        finally:
            owner.communicate()


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def live_placement_groups():
    import ray

    return [group for group in ray.util.placement_group_table().values() if group["state"] != "REMOVED"]
