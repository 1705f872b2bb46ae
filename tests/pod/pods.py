"""Emulated pods in processes of their own, so that many tests and commands can share one."""

import subprocess
import sys
from contextlib import contextmanager

import psutil

_KEEP_UP = """
import ast, sys, tpu_ray
with tpu_ray.emulate(*ast.literal_eval(sys.argv[1]), dashboard=False) as pod:
    print("address", pod.address, flush=True)
    sys.stdin.read()
"""


@contextmanager
def pod_in_background(name, num_slices=1, host_env=None):
    command = [sys.executable, "-c", _KEEP_UP, repr((name, num_slices, host_env))]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as owner:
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


def evict(pod, rank):
    """As Kubernetes does it. Ray's own handler then drains the node."""
    pod._hosts[rank]._process.terminate()
