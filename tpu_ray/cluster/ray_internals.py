"""Every use of Ray's private API, and all that differs between its releases. A test fails when Ray moves any of it."""

import inspect
import json
import os
import re
import threading
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import ray
from packaging.version import Version
from ray._common.usage import usage_constants
from ray._private import ray_constants, services, state, utils, worker
from ray._private.node import Node
from ray._private.parameter import RayParams
from ray._raylet import Config, GcsClient  # type: ignore[attr-defined]
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated import autoscaler_pb2, gcs_pb2

# The first that labels a TPU host with its slice and its place there.
OLDEST_RELEASE = "2.49"
FIRST_UNSUPPORTED_RELEASE = "3"
FIRST_RELEASE_WITH_TPU7X = "2.54"
_GCS_TIMEOUT_S = 30
_NOTES, _NOTE_TIMEOUT_S = b"tpu_ray", 1
_OWN_TYPE = re.compile("node_[0-9a-f]{56}")


def is_at_least(release: str) -> bool:
    """A nightly or a vendor's build counts as the release that it is named after."""
    return Version(Version(ray.__version__).base_version) >= Version(release)


HAS_TOKEN_AUTHENTICATION = is_at_least("2.52")
DRIVERS_KEEP_EXPORTING: bool = ray_constants.RAY_ENABLE_OPEN_TELEMETRY
"""With OpenCensus, the older default, a process's metrics freeze for good at its first `ray.shutdown()`."""
REFUSALS: tuple[type[Exception], ...] = (ConnectionError, ray.exceptions.RpcError)
"""What joining a cluster raises when it can't be reached or won't have us."""
if HAS_TOKEN_AUTHENTICATION:
    from ray._private.authentication import authentication_token_setup
    from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

    REFUSALS += (ray.exceptions.AuthenticationError,)

# Releases in the 2.50s say this at every `ray.init`, about actors that hold no accelerator.
warnings.filterwarnings("ignore", "Tip: In future versions of Ray, Ray will no longer override", FutureWarning)


class Gcs:
    """What can be asked of a cluster before joining it."""

    def __init__(self, address: str) -> None:
        if HAS_TOKEN_AUTHENTICATION:  # Without a token, the client would abort the process.
            authentication_token_setup.ensure_token_if_auth_enabled(create_token_if_missing=False)
        self._client = GcsClient(address=address)

    def versions_if_different(self) -> tuple[str, str] | None:
        """Its Ray and its Python, if Ray would refuse this process for them."""
        stored = self._client.internal_kv_get(b"CLUSTER_METADATA", ray_constants.KV_NAMESPACE_CLUSTER, _GCS_TIMEOUT_S)
        if not stored:
            return None
        metadata = json.loads(stored)
        try:
            utils.check_version_info(metadata, "this machine")
        except RuntimeError:
            return metadata["ray_version"], metadata["python_version"]
        return None

    def has_node_here(self) -> bool:
        """A driver needs a node's socket."""
        return bool(self._nodes_here())

    @contextmanager
    def head_preferred(self) -> Iterator[None]:
        """For `ray.init`. Older releases pick any node of this machine, and a driver is lost with its node."""
        choose = services.get_node_to_connect_for_driver
        heads = [node.node_id.hex() for node in self._nodes_here() if node.is_head_node]
        if heads and "node_name" not in inspect.signature(choose).parameters:
            services.get_node_to_connect_for_driver = lambda address, *_: services.get_node(address, heads[0])
        try:
            yield
        finally:
            services.get_node_to_connect_for_driver = choose

    def _nodes_here(self) -> list[Any]:
        alive = gcs_pb2.GcsNodeInfo.ALIVE  # type: ignore[attr-defined]
        nodes = self._client.get_all_node_info(timeout=_GCS_TIMEOUT_S).values()
        return [node for node in nodes if node.state == alive and os.path.exists(node.raylet_socket_name)]


def gcs_ping() -> Callable[[float], bool | None]:
    """Gives what asks this process's GCS whether it is there, within a time. None means that Ray was shut down."""
    own: Any = worker.global_worker
    client = own.gcs_client

    def ping(timeout_s: float) -> bool | None:
        if not ray.is_initialized() or own.gcs_client is not client:
            return None
        try:
            client.internal_kv_exists(b"CLUSTER_METADATA", ray_constants.KV_NAMESPACE_CLUSTER, timeout_s)
        except ray.exceptions.RayError:
            return False
        return True

    return ping


def set_job_note(job_id: str, text: str | None) -> None:
    """Any client of the cluster can read it. None removes it."""
    own: Any = worker.global_worker
    if text is None:
        own.gcs_client.internal_kv_del(job_id.encode(), False, _NOTES, _NOTE_TIMEOUT_S)
    else:
        own.gcs_client.internal_kv_put(job_id.encode(), text.encode(), True, _NOTES, _NOTE_TIMEOUT_S)


def job_note(job_id: str) -> str:
    own: Any = worker.global_worker
    return str((own.gcs_client.internal_kv_get(job_id.encode(), _NOTES, _GCS_TIMEOUT_S) or b"").decode())


def free_resources_by_node() -> dict[str, dict[str, float]]:
    return dict(state.available_resources_per_node())


def draining_nodes() -> set[str]:
    return set(state.state.get_draining_nodes())


@dataclass(frozen=True)
class AutoscalerStatus:
    """What an autoscaler publishes. It does not publish the groups that it may add to."""

    is_v2: bool
    launching: bool
    refused_groups: Collection[str] = ()
    """The ids of placement groups that it can't make room for. Only version 2 says."""


def autoscaler_status(head_resource: str) -> AutoscalerStatus | None:
    """None without an autoscaler. Version 2 does not say what the nodes that it is launching will have."""
    own: Any = worker.global_worker
    if is_autoscaler_v2(fetch_from_server=True, gcs_client=own.gcs_client):
        reply = own.gcs_client.get_cluster_status(timeout_s=_GCS_TIMEOUT_S)
        found = autoscaler_pb2.GetClusterStatusReply.FromString(reply).autoscaling_state  # type: ignore[attr-defined]
        refused = {request.details.partition(":")[0] for request in found.infeasible_gang_resource_requests}
        return AutoscalerStatus(True, bool(found.pending_instance_requests or found.pending_instances), refused)
    stored = own.gcs_client.internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS.encode(), None, _GCS_TIMEOUT_S)
    report = json.loads(stored or "{}").get("autoscaler_report")
    # Every head runs one for `ray status`. It can launch nothing, and calls each node a type of its own.
    if not report or all(_OWN_TYPE.fullmatch(kind) for kind in report["node_type_mapping"].values()):
        return None
    return AutoscalerStatus(False, head_resource in report["pending_resources"])


def on_kuberay() -> bool:
    return usage_constants.KUBERAY_ENV in os.environ


def local_cluster_addresses() -> list[str]:
    """Of the clusters with a node on this machine, the one that `ray start` began last first."""
    getattr(services.find_gcs_addresses, "cache_clear", lambda: None)()  # Only newer releases remember them.
    latest = utils.read_ray_address()
    return sorted(services.find_gcs_addresses(), key=lambda address: address != latest)


def dashboard_url() -> str | None:
    address = worker.get_dashboard_url()
    return f"http://{address}" if address else None


def serve_http_options() -> Any:
    """Those of the cluster's Ray Serve, or None if it is not running."""
    from ray.serve._private.constants import SERVE_CONTROLLER_NAME, SERVE_NAMESPACE

    try:
        controller = ray.get_actor(SERVE_CONTROLLER_NAME, namespace=SERVE_NAMESPACE)
    except ValueError:
        return None
    return ray.get(controller.get_http_config.remote(), timeout=_GCS_TIMEOUT_S)


def serve_only_listens_at() -> str | None:
    """The head's address, if the running Serve has its one proxy there and that is another machine."""
    from ray.serve._private.constants import SERVE_CONTROLLER_NAME, SERVE_NAMESPACE

    controller = ray.get_actor(SERVE_CONTROLLER_NAME, namespace=SERVE_NAMESPACE)
    if hasattr(controller, "get_proxy_location"):
        location = ray.get(controller.get_proxy_location.remote(), timeout=_GCS_TIMEOUT_S)
    else:  # Older releases.
        location = serve_http_options().location
    if location != "HeadOnly":
        return None
    nodes, here = [node for node in ray.nodes() if node["Alive"]], ray.get_runtime_context().get_node_id()
    heads = {node["NodeManagerAddress"] for node in nodes if "node:__internal_head__" in node["Resources"]}
    return min(heads - {node["NodeManagerAddress"] for node in nodes if node["NodeID"] == here}, default=None)


def resource_of_this_node() -> dict[str, float]:
    """What to ask for, to run on this node. Serve takes no label selector in older releases."""
    here = ray.get_runtime_context().get_node_id()
    [node] = [node for node in ray.nodes() if node["NodeID"] == here]
    # Emulated nodes share one address.
    head = "node:__internal_head__"
    return {head if head in node["Resources"] else f"node:{node['NodeManagerAddress']}": 0.001}


def ray_prints_actor_output() -> bool:
    return any(thread.name == "ray_print_logs" for thread in threading.enumerate())


@contextmanager
def ray_settings(variables: dict[str, str | None]) -> Iterator[None]:
    """Sets or unsets variables for a while. Ray reads some only once, so its copies are changed too."""
    before = {name: os.environ.get(name) for name in variables}
    was_multi_machine = ray_constants.ENABLE_RAY_CLUSTER
    _apply(variables)
    if os.environ.get(ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR) == "0":
        ray_constants.ENABLE_RAY_CLUSTER = False
    try:
        yield
    finally:
        ray_constants.ENABLE_RAY_CLUSTER = was_multi_machine
        _apply(before)


def _apply(variables: dict[str, str | None]) -> None:
    for name, value in variables.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value
    Config.initialize("")
    if HAS_TOKEN_AUTHENTICATION:
        AuthenticationTokenLoader.instance().reset_cache()


def start_node(*, head: bool, **parameters: Any) -> Node:
    """`ray start` won't add a node to a cluster that is confined to loopback. SIGTERM does what it does there."""
    node = Node(RayParams(**parameters), head=head, shutdown_at_exit=True, spawn_reaper=True)
    if head:  # Without this file, a submitted job is pointed at any one of the machine's clusters.
        utils.write_ray_address(node.gcs_address, parameters["temp_dir"])
    return node
