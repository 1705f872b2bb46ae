"""The process behind a `LocalNode`. It starts Ray, and takes it down again when its standard input closes."""

import json
import os
import shutil
import sys
import threading
from contextlib import suppress

import psutil

from tpu_ray.core.files import write_file


def kill_tree(pid: int) -> None:
    """Parents first, so that, as when a VM goes, no process gets to report its child's death."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        tree = [process for process in (root, *root.children(recursive=True)) if process.pid != os.getpid()]
        for process in tree:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def _end_with_owner(go: threading.Event, pod_folder: str) -> None:
    for _ in sys.stdin:
        go.set()
    kill_tree(os.getpid())
    shutil.rmtree(pod_folder, ignore_errors=True)
    os._exit(0)


def main() -> None:
    plan = json.loads(sys.argv[1])
    go = threading.Event()
    watcher = threading.Thread(target=_end_with_owner, args=(go, plan["pod_folder"]), daemon=True)
    watcher.start()

    # Imported while the head is still starting.
    from tpu_ray.cluster.ray_internals import start_node

    go.wait()
    node = start_node(**plan["ray"])
    write_file("ready", node.node_id)
    watcher.join()
