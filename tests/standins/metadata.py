"""GCE's metadata server, on loopback."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_PREFIX = "/computeMetadata/v1/"


def _full_key(key):
    """A bare name such as 'tpu-env' is one of the instance's attributes."""
    return key if "/" in key else f"instance/attributes/{key}"


def gce_values(shape, worker_id, hosts=None, old_endpoints=False, name="my-pod"):
    """What one VM of a slice is told. Endpoints are bare host names or, in the old format, name:id:ip."""
    hosts = hosts or ["127.0.0.1"] * shape.hosts
    tpu_env = {
        "ACCELERATOR_TYPE": shape.accelerator_type,
        "TOPOLOGY": shape.topology_name,
        "WORKER_ID": worker_id,
        "HOST_BOUNDS": ",".join(map(str, shape.host_bounds)),
        "CHIPS_PER_HOST_BOUNDS": ",".join(map(str, shape.chips_per_host_bounds)),
        "ZONE": "us-central2-b",
    }
    if shape.generation.name not in ("v2", "v3"):
        tpu_env["TPU_PROCESS_BOUNDS"] = tpu_env["HOST_BOUNDS"]
        tpu_env["TPU_CHIPS_PER_PROCESS_BOUNDS"] = tpu_env["CHIPS_PER_HOST_BOUNDS"]
    endpoints = (
        [f"t1v-n-w-{index}:{7000 + index}:{host}" for index, host in enumerate(hosts)] if old_endpoints else hosts
    )
    return {
        "accelerator-type": shape.accelerator_type,
        "instance-id": name,
        "agent-worker-number": str(worker_id),
        "worker-network-endpoints": ",".join(endpoints),
        "tpu-env": "".join(f"{key}: '{value}'\n" for key, value in tpu_env.items()),
    }


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        key = self.path.removeprefix(_PREFIX)
        self.server.requests.append(key)
        self.server.answering.wait()
        value = self.server.values.get(key)
        if self.headers["Metadata-Flavor"] != "Google":
            value = 403
        status, body = (200, value.encode()) if isinstance(value, str) else (value or 404, b"")
        self.send_response(status)
        self.send_header("Metadata-Flavor", "Google")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class MetadataServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.env = {"GCE_METADATA_IP": self.address}
        self.values = {"instance/preempted": "FALSE", "instance/maintenance-event": "NONE"}
        self.requests = []
        self.answering = threading.Event()
        """Clear it, and requests hang."""
        self.answering.set()

    def set(self, key, value):
        """Text is served, a number is sent as an error status, and None removes the key."""
        self.values[_full_key(key)] = value

    def handle_error(self, request, client_address):
        """A client that gave up is not the server's failure."""


@contextmanager
def fake_metadata(values=None):
    with MetadataServer() as server:
        for key, value in (values or {}).items():
            server.set(key, value)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True)
        thread.start()
        try:
            yield server
        finally:
            server.answering.set()
            server.shutdown()
            thread.join()
