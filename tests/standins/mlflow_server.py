"""A real `mlflow server` on loopback, and a proxy that makes outages."""

import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from http.client import HTTPConnection

from tests.waiting import wait_until
from tpu_ray.host.probes.network import free_port

START_TIMEOUT_S = 180


@contextmanager
def mlflow_server(folder):
    """Yields the server's URL. Its store, artifacts and log are kept in `folder`."""
    port = free_port("127.0.0.1")
    log = folder / "server.log"
    command = [
        *(sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"),
        *("--backend-store-uri", f"sqlite:///{folder}/server.db", "--artifacts-destination", f"{folder}/artifacts"),
    ]
    env = {**os.environ, "MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    env["MLFLOW_MODEL_CATALOG_URI"] = ""  # Some pages of the UI would have the server fetch it from GitHub.
    with log.open("w") as output:
        server = subprocess.Popen(command, cwd=folder, env=env, stdout=output, stderr=output, start_new_session=True)

    def healthy():
        assert server.poll() is None, log.read_text()
        connection = HTTPConnection("127.0.0.1", port, timeout=5)
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False
        finally:
            connection.close()

    try:
        wait_until(healthy, START_TIMEOUT_S, "the MLflow server")
        yield f"http://127.0.0.1:{port}"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


class OutageProxy:
    """Relays to a loopback server. Set `mode` at any time:

    up      everything passes
    down    connections are cut
    silent  requests are swallowed, and never answered
    lossy   a log-batch request takes effect, but its answer is cut
    no-artifacts   only uploads are cut
    """

    def __init__(self, url, mode="up"):
        self.mode = mode
        self.received = b""
        self.faults = 0
        self._target = ("127.0.0.1", int(url.rpartition(":")[2]))
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        _cut(self._listener)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._relay, args=(self._listener.accept()[0],), daemon=True).start()

    def _relay(self, client):
        lose_answer = threading.Event()
        with suppress(OSError), client, socket.create_connection(self._target) as server:
            threading.Thread(target=self._answer, args=(server, client, lose_answer), daemon=True).start()
            while data := client.recv(2**16):
                self.received += data
                mode = self.mode
                if mode == "lossy" and b"/log-batch" in data:
                    lose_answer.set()
                if mode in ("down", "silent") or (mode == "no-artifacts" and b"/mlflow-artifacts/" in data):
                    self.faults += 1
                    if mode != "silent":
                        break
                else:
                    server.sendall(data)
            _cut(client)
            _cut(server)

    def _answer(self, server, client, lose_answer):
        with suppress(OSError):
            while data := server.recv(2**16):
                if lose_answer.is_set():
                    self.faults += 1
                    break
                client.sendall(data)
        _cut(client)


def _cut(connection):
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
