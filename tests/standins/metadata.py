"""GCE's metadata server, on loopback. As a program, it serves a VM the values in a file, until its input closes."""

import json
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

_PREFIX = "/computeMetadata/v1/"


def _full_key(key):
    """A bare name such as 'tpu-env' is one of the instance's attributes."""
    return key if "/" in key else f"instance/attributes/{key}"


def gce_values(shape, worker_id, hosts=None, old_endpoints=False, name="my-pod", multislice=None):
    """What one VM of a slice is told. Endpoints are bare host names or, in the old format, name:id:ip.

    `multislice` is the slice's index, the number of slices and the coordinator. JAX reads those three keys.
    """
    hosts = hosts or ["127.0.0.1"] * shape.hosts
    tpu_env = {
        "ACCELERATOR_TYPE": shape.accelerator_type,
        "TOPOLOGY": shape.topology_name,
        "WORKER_ID": worker_id,
        "HOST_BOUNDS": ",".join(map(str, shape.host_bounds)),
        "CHIPS_PER_HOST_BOUNDS": ",".join(map(str, shape.chips_per_host_bounds)),
        "NODE_ID": name,
        "ZONE": "us-central2-b",
    }
    if multislice:
        keys = ("MEGASCALE_SLICE_ID", "MEGASCALE_NUM_SLICES", "MEGASCALE_COORDINATOR_ADDRESS")
        tpu_env |= zip(keys, multislice, strict=True)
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
        "tpu-env": "".join(f"{key}: '{value}'\n" for key, value in sorted(tpu_env.items())),
    }


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        key = self.path.removeprefix(_PREFIX)
        self.server.requests.append(key)
        self.server.answering.wait()
        value = self.server.value_of(key)
        if self.headers["Metadata-Flavor"] != "Google":
            value = 403
        status, body = (200, value.encode()) if isinstance(value, str) else (value or 404, b"<!DOCTYPE html>")
        self.send_response(status)
        self.send_header("Metadata-Flavor", "Google")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class MetadataServer(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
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

    def value_of(self, key):
        return self.values.get(key)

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


class _VmServer(MetadataServer):
    def value_of(self, key):
        attributes = json.loads(Path(sys.argv[1]).read_text())
        return attributes.get(key.removeprefix("instance/attributes/"), self.values.get(key))


if __name__ == "__main__":
    # Ray's URL has no port, and no setting.
    threading.Thread(target=_VmServer(80).serve_forever, daemon=True).start()
    print("listening", flush=True)
    sys.stdin.read()
