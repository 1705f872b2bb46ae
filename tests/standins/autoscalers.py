"""Ray's own autoscalers on loopback, with stand-ins only for Kubernetes and KubeRay's operator.

Run as a module, it is the autoscaler's process.
"""

import json
import os
import re
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

from tpu_ray.cluster import ray_internals
from tpu_ray.cluster.connection import connected
from tpu_ray.cluster.local.node import LocalNode
from tpu_ray.cluster.local.node_main import kill_tree
from tpu_ray.cluster.local.registry import new_cluster
from tpu_ray.core.files import write_file
from tpu_ray.emulator.hardware import host_variables, install_chips
from tpu_ray.slices.inventory import EMULATED_LABEL
from tpu_ray.slices.pci import HOST_ROOT_VARIABLE
from tpu_ray.slices.shape import resolve_slice

REPOSITORY = Path(__file__).parents[2]
ON_KUBERAY = {"RAY_USAGE_STATS_KUBERAY_IN_USE": "1"}


@contextmanager
def _head(version, instance, node_type, **variables):
    """Connects this process. Gives the cluster's folder and address."""
    identity = {"RAY_CLOUD_INSTANCE_ID": instance, "RAY_NODE_TYPE_NAME": node_type, **variables}
    with new_cluster() as (folder, address):
        head = LocalNode(folder, "head")
        config = {"enable_autoscaler_v2": version == 2, "enable_worker_prestart": False}
        with patch.dict(os.environ, identity):
            head.boot_head(address, False, _system_config=config)
        try:
            head.start_ray()
            with connected(address):
                yield folder, address
        finally:
            head.kill()


@contextmanager
def _autoscaler(folder, address, version, provider, variables):
    env = os.environ | {"AUTOSCALER_UPDATE_INTERVAL_S": "1", "HOME": str(folder)} | variables
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    command = [sys.executable, "-m", __name__, str(folder), address, str(version), provider]
    with (folder / "autoscaler.log").open("w") as log:
        process = subprocess.Popen(command, cwd=REPOSITORY, env=env, stdout=log, stderr=log)
    try:
        yield
    finally:
        kill_tree(process.pid)
        process.wait()
        lines = (folder / "autoscaler.log").read_text().splitlines()
        print(*[line for line in lines if not re.search("Calculating hashes|Fetched pod", line)][-80:], sep="\n")


@contextmanager
def without_autoscaling():
    """What a plain `ray start --head` runs, so that `ray status` has something to show."""
    with _head(1, "", "") as (folder, address), _autoscaler(folder, address, 1, "none", {}):
        yield


@contextmanager
def fake_multinode(name, version):
    """Ray's provider for tests, which starts a node on this machine: here, an emulated slice of one host."""
    from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID, FAKE_HEAD_NODE_TYPE

    shape, head_id = resolve_slice(name), {"RAY_OVERRIDE_NODE_ID_FOR_TESTING": FAKE_HEAD_NODE_ID}
    with _head(version, FAKE_HEAD_NODE_ID, FAKE_HEAD_NODE_TYPE, **head_id) as (folder, address):
        install_chips(folder / "root", shape)
        resources = {"CPU": 2, "TPU": shape.chips, f"TPU-{shape.pod_type}-head": 1, "object_store_memory": 2**29}
        types = {
            FAKE_HEAD_NODE_TYPE: {"resources": {"CPU": 1}, "node_config": {}, "max_workers": 0},
            "tpu": {"resources": resources, "labels": {EMULATED_LABEL: "true"}, "node_config": {}, "max_workers": 3},
        }
        write_file(folder / "types.json", json.dumps(types))
        variables = host_variables(shape, "autoscaled", 0) | {HOST_ROOT_VARIABLE: str(folder / "root")}
        with _autoscaler(folder, address, version, "fake", variables | {"RAY_FAKE_CLUSTER": "1"}):
            yield address


class KubeRay:
    """Keeps `numOfHosts` pods for each replica. Those of the slices in `in_stock` start; the others stay pending."""

    def __init__(self, folder, address, cluster, in_stock):
        self.address, self._folder, self._in_stock = address, folder, in_stock
        self._pods, self._nodes = {"head": _pod("head", "head", "headgroup", "running")}, []
        self._done = threading.Event()
        cluster["metadata"]["namespace"] = "default"
        write_file(folder / "raycluster.json", json.dumps(cluster))
        self._publish()

    @property
    def slices(self):
        """How many each group has been told to have, leaving out the empty ones."""
        return {group["groupName"]: group["replicas"] for group in self._groups() if group["replicas"]}

    def _groups(self):
        return json.loads((self._folder / "raycluster.json").read_text())["spec"]["workerGroupSpecs"]

    def _publish(self):
        write_file(self._folder / "pods.json", json.dumps(list(self._pods.values())))

    def reconcile(self):
        while not self._done.wait(0.1):
            for group in self._groups():
                for replica in range(group["replicas"]):
                    self._add_replica(group, f"{group['groupName']}-{replica}")

    def _add_replica(self, group, replica):
        names = [f"{replica}-{worker}" for worker in range(group["numOfHosts"])]
        if names[0] in self._pods:
            return
        self._pods |= {name: _pod(name, "worker", group["groupName"], "waiting", replica) for name in names}
        self._publish()
        if not (shape := self._in_stock.get(group["groupName"])):
            return
        # Worker 0, which has the head resource, comes last.
        for worker, name in reversed(list(enumerate(names))):
            self._nodes.append(node := LocalNode(self._folder, f"w{len(self._nodes)}"))
            install_chips(node.folder / "root", shape)
            variables = host_variables(shape, replica, worker) | {HOST_ROOT_VARIABLE: str(node.folder / "root")}
            variables |= {"RAY_CLOUD_INSTANCE_ID": name, "RAY_NODE_TYPE_NAME": group["groupName"]}
            labels, resources = group["labels"] | {EMULATED_LABEL: "true"}, {"TPU": shape.chips_per_host}
            node.boot(variables, head=False, gcs_address=self.address, num_cpus=2, resources=resources, labels=labels)
            self._pods[name] = _pod(name, "worker", group["groupName"], "running", replica)
            self._publish()
            node.start_ray()

    def close(self, operator):
        self._done.set()
        operator.join()
        for node in self._nodes:
            node.kill()


def _pod(name, kind, group, state, replica=None):
    labels = {"ray.io/node-type": kind, "ray.io/group": group} | ({"replicaIndex": replica} if replica else {})
    status = {"containerStatuses": [{"state": {state: {}}}]} | ({"podIP": "127.0.0.1"} if state == "running" else {})
    return {"metadata": {"name": name, "labels": labels}, "spec": {"containers": [{}]}, "status": status}


@contextmanager
def kuberay(cluster, version, in_stock=None):
    """`cluster` is a RayCluster. `in_stock` gives, by group, the shape of the slices that the cloud has."""
    options = cluster["spec"].get("autoscalerOptions", {})
    with ExitStack() as undo:
        undo.enter_context(ray_internals.ray_settings(ON_KUBERAY))
        folder, address = undo.enter_context(_head(version, "head", "headgroup"))
        operator = KubeRay(folder, address, cluster, in_stock or {})
        (thread := threading.Thread(target=operator.reconcile)).start()
        undo.callback(operator.close, thread)
        variables = {entry["name"]: entry["value"] for entry in options.get("env", [])}
        undo.enter_context(_autoscaler(folder, address, version, "kuberay", variables))
        yield operator


def _serve_kubernetes_from(folder):
    from ray.autoscaler._private.kuberay.node_provider import KubernetesHttpApiClient

    def get(self, path):
        if path.startswith("pods?"):
            return {"metadata": {"resourceVersion": "1"}, "items": json.loads((folder / "pods.json").read_text())}
        assert path.startswith("rayclusters/"), path
        return json.loads((folder / "raycluster.json").read_text())

    def apply(self, path, payload, **_):
        cluster = get(self, path)
        for change in payload:
            _, _, _, index, field = change["path"].split("/")
            cluster["spec"]["workerGroupSpecs"][int(index)][field] = change["value"]
        write_file(folder / "raycluster.json", json.dumps(cluster))
        return cluster

    KubernetesHttpApiClient.__init__ = lambda self, namespace: None
    KubernetesHttpApiClient.get, KubernetesHttpApiClient.patch = get, apply


def _fake_config(folder, address, version):
    from ray.autoscaler._private import providers
    from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_TYPE

    switches = ["use_node_id_as_ip", "disable_node_updaters", "disable_launch_config_check"]
    provider = {"type": "fake_multinode", "gcs_address": address, "launch_multiple": version == 2}
    commands = ["initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"]
    config = {
        "cluster_name": "fake",
        "max_workers": 8,
        "provider": provider | dict.fromkeys(switches, True),
        "available_node_types": json.loads((folder / "types.json").read_text()),
        "head_node_type": FAKE_HEAD_NODE_TYPE,
        "upscaling_speed": 1.0,
        "idle_timeout_minutes": 5,
        "auth": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        **{f"{name}_commands": [] for name in commands},
    }
    write_file(folder / "config.yaml", json.dumps(config))
    # The file that has this provider's defaults is not in Ray's wheel.
    providers._DEFAULT_CONFIGS["fake_multinode"] = lambda: str(folder / "config.yaml")
    return str(folder / "config.yaml")


def main(folder, address, version, provider):
    from ray.autoscaler._private.kuberay.autoscaling_config import AutoscalingConfigProducer
    from ray.autoscaler._private.monitor import Monitor
    from ray.autoscaler.v2.instance_manager.config import FileConfigReader, KubeRayConfigReader
    from ray.autoscaler.v2.monitor import AutoscalerMonitor

    config = None
    if provider == "kuberay":
        _serve_kubernetes_from(folder)
        config = AutoscalingConfigProducer("tpu-ray", "default")
    elif provider == "fake":
        config = _fake_config(folder, address, version)
    if version == 1:
        Monitor(address, config).run()
    else:
        reader = KubeRayConfigReader(config) if provider == "kuberay" else FileConfigReader(config, True)
        AutoscalerMonitor(address, reader).run()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]), sys.argv[4])
