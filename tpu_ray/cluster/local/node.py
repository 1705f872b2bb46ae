"""One Ray node on this machine, with folders and variables of its own."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tpu_ray.cluster.local.node_main import kill_tree
from tpu_ray.cluster.local.registry import LOOPBACK
from tpu_ray.core.errors import Cause, Diagnosis, GangError
from tpu_ray.host.probes.network import free_port

_START_TIMEOUT_S = 180
_OBJECT_STORE_BYTES = 2**30
# What the driver's own machine says about TPUs or another cluster is not true of an emulated host.
_NOT_INHERITED = (
    "TPU_",
    "MEGASCALE_",
    "CLOUD_TPU_",
    "JAX_PLATFORM",
    "PJRT_",
    "RAY_JOB_",
    "RAY_REDIS_",
    "GCE_METADATA_IP",
)
_PACKAGE_PARENT = Path(__file__).parents[3]
_RUN_MAIN = "from tpu_ray.cluster.local.node_main import main; main()"


class LocalNode:
    """A Ray node in a child process, which ends when this process does."""

    def __init__(self, pod_folder: Path, name: str) -> None:
        self._pod_folder = pod_folder
        self._name = name
        self.folder = Path(tempfile.mkdtemp(prefix=f"{name}-", dir=pod_folder))
        self.node_id = ""
        for part in ("home", "tmp", "work"):
            (self.folder / part).mkdir()
        # Without this file, Ray asks the cloud's metadata address where it is running.
        (self.folder / "home" / "ray_bootstrap_config.yaml").write_text("{}")

    def boot(self, variables: Mapping[str, str], **ray_parameters: Any) -> None:
        """Returns at once. Ray starts on `start_ray`."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith(_NOT_INHERITED)}
        search_path = [os.path.abspath(entry) for entry in inherited.get("PYTHONPATH", "").split(os.pathsep) if entry]
        private = {
            "HOME": str(self.folder / "home"),
            "TMPDIR": str(self.folder / "tmp"),
            # A Ray job's `python` is this one, as on a pod that `up` has made.
            "PATH": os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()]),
            "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", os.path.expanduser("~/.local")),
            **({"PYTHONPATH": os.pathsep.join(search_path)} if search_path else {}),
        }
        variables = dict(variables)
        # Ray won't start with a mask that hides chips, so the node's workers get it behind Ray's back.
        mask = {name: variables.pop(name) for name in ["TPU_VISIBLE_CHIPS"] if name in variables}
        ray_parameters |= {
            "env_vars": mask,
            "node_ip_address": LOOPBACK,
            "node_name": self._name,
            "num_gpus": 0,
            "temp_dir": str(self._pod_folder),
            # In a shared one, each node would delete a job's working_dir from under the others to unpack its own.
            "runtime_env_dir_name": f"{self.folder.name}/runtime_resources",
            "object_store_memory": _OBJECT_STORE_BYTES,
            "min_worker_port": 0,
            "max_worker_port": 0,
            # A job's logs come through this port, and Ray 2.49 records a 0 as it is.
            "dashboard_agent_listen_port": free_port(LOOPBACK) if ray_parameters.get("include_dashboard") else 0,
            # The nodes share a log folder, so every node's monitor would forward every line.
            "include_log_monitor": ray_parameters["head"],
            "plasma_store_socket_name": str(self.folder / "plasma"),
            "raylet_socket_name": str(self.folder / "raylet"),
        }
        plan = json.dumps({"pod_folder": str(self._pod_folder), "ray": ray_parameters})
        start = f"import sys; sys.path.append({str(_PACKAGE_PARENT)!r}); {_RUN_MAIN}"
        with (self.folder / "node.log").open("wb") as log:
            # A session of its own, so that Ctrl-C reaches the driver alone.
            self._process = subprocess.Popen(
                [sys.executable, "-c", start, plan],
                cwd=self.folder / "work",
                env=inherited | private | variables,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                start_new_session=True,
            )

    def boot_head(self, address: str, dashboard: bool, **ray_parameters: Any) -> None:
        self.boot(
            {},
            head=True,
            gcs_server_port=int(address.rpartition(":")[2]),
            include_dashboard=dashboard,
            dashboard_port=free_port(LOOPBACK),
            no_monitor=True,
            # Declared, so that Ray looks for no TPU even on a machine that has one.
            resources={"TPU": 0},
            **ray_parameters,
        )

    def start_ray(self) -> None:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):  # It has died, and its log says why.
            self._process.stdin.write(b"go\n")
        ready = self.folder / "work" / "ready"
        deadline = time.monotonic() + _START_TIMEOUT_S
        while not ready.exists():
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise GangError(
                    Diagnosis(
                        Cause.HOST_MISSING,
                        f"the emulator's {self._name} did not start",
                        "Check free memory, and space in /tmp and /dev/shm; or emulate a smaller slice.",
                        evidence=(self.folder / "node.log").read_text(errors="replace")[-2000:],
                    )
                )
            time.sleep(0.05)
        self.node_id = ready.read_text()

    def kill(self) -> None:
        if self._process.poll() is None:
            kill_tree(self._process.pid)
        self._process.communicate()
