"""Cloud Storage on loopback: as much of its JSON API as gcsfs, google-cloud-storage and tensorstore use.

`gs://bucket` is a flat regional bucket. `gs://hierarchical` and `gs://zonal` are what they say.
"""

import base64
import hashlib
import json
import re
import select
import socket
import ssl
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c

from tests.standins.gcs_access import HOST, client_env, close_clients, in_this_process, server_context
from tests.standins.gcs_buckets import Buckets, Refusal, Request
from tests.standins.gcs_grpc import grpc_server

_ROUTE = re.compile(
    r"(?:/download|/upload)?/storage/v1/b/(?P<bucket>[^/]+)(?P<objects>/o(?:/(?P<key>[^/]+))?)?"
    r"(?:/(?P<verb>rewriteTo|copyTo|moveTo)(?:/b/(?P<to_bucket>[^/]+))?/o/(?P<to_key>[^/]+))?/?"
)
_TIME = "2025-01-01T00:00:00.000Z"
_PERMISSIONS = {"GET": "objects.get", "DELETE": "objects.delete"}
_MAX_PAGE, _MAX_BATCH, _UPLOAD_UNIT = 1000, 100, 2**18


class FakeGcs(Buckets):
    def __init__(self, address, folder):
        super().__init__()
        self.url = f"http://{address}"
        self.env = client_env(folder, address)
        self.grpc = "up"
        """For new connections. A firewall makes it "refused" or "silent"."""
        self._uploads = []

    def answer(self, method, target, headers, body):
        """The status, the headers and a body of bytes or JSON."""
        url = urlsplit(target)
        query = dict(parse_qsl(url.query))
        if url.path == "/batch/storage/v1":
            return self._batch(body.decode())
        if not (route := _ROUTE.fullmatch(url.path)):
            raise Refusal(404, f"Not Found: {url.path}")
        bucket, key = unquote(route["bucket"]), unquote(route["key"] or query.get("name", ""))
        name, to_bucket = f"{bucket}/{key}" if key else bucket, unquote(route["to_bucket"] or bucket)
        request, uploads = Request(method, name), url.path.startswith("/upload")
        with self.lock:
            self.requests.append(request)
            self.check(to_bucket, _PERMISSIONS.get(method, "objects.create") if route["objects"] else "buckets.get")
            if {bucket, to_bucket} & self.zonal and (uploads or route["verb"] in ("rewriteTo", "copyTo")):
                raise Refusal(400, "A zonal bucket takes only appendable objects, over gRPC.")
            if uploads:
                return self._upload(request, query, headers, body)
            if not key:
                return 200, {}, self._list(bucket, query)
            self.check_exists(name, query.get("generation"))
            self.check_generation(name, query)
            if route["verb"]:
                copy, finalized = f"{to_bucket}/{unquote(route['to_key'])}", name not in self.unfinalized
                self.put(copy, self.delete(name) if route["verb"] == "moveTo" else self.objects[name], finalized)
                described = self._describe(copy)
                return 200, {}, {"done": True, "resource": described} if route["verb"] == "rewriteTo" else described
            if method == "DELETE":
                self.delete(name)
                return 204, {}, b""
            if query.get("alt") == "media":
                return self._download(request, headers.get("Range"))
            return 200, {}, self._describe(name)

    def _batch(self, body):
        """It succeeds even if its parts fail."""
        calls = re.findall(r"^(DELETE) (\S+) HTTP/1.1", body, re.M)
        if len(calls) > _MAX_BATCH:
            raise Refusal(400, f"A batch takes at most {_MAX_BATCH} calls.")
        self.requests.append(Request("BATCH", ""))
        parts = ""
        for method, target in calls:
            status, _, content = _encoded(self.answer, method, target, {}, b"")
            parts += "--batch_0\r\nContent-Type: application/http\r\n\r\n"
            parts += f"HTTP/1.1 {status} {HTTPStatus(status).phrase}\r\n\r\n{content.decode()}\r\n"
        return 200, {"Content-Type": "multipart/mixed; boundary=batch_0"}, f"{parts}--batch_0--\r\n".encode()

    def _describe(self, name):
        bucket, _, key = name.partition("/")
        # What is said of an object that may still grow lags behind it.
        data = b"" if name in self.unfinalized else self.objects[name]
        md5 = {} if bucket in self.zonal else {"md5Hash": base64.b64encode(hashlib.md5(data).digest()).decode()}
        return {
            "kind": "storage#object",
            "bucket": bucket,
            "name": key,
            "size": str(len(data)),
            "generation": self.generation(name),
            "metageneration": "1",
            "etag": self.generation(name),
            "timeCreated": _TIME,
            "updated": _TIME,
            **({} if name in self.unfinalized else {"timeFinalized": _TIME}),
            "crc32c": base64.b64encode(google_crc32c.Checksum(data).digest()).decode(),
            **md5,
        }

    def _list(self, bucket, query):
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        first = max(query.get("startOffset", ""), query.get("pageToken", ""))
        entries = {}
        folders = self.folders - {f"{bucket}/{prefix}"} if query.get("includeFoldersAsPrefixes") else ()
        for name in sorted({*self.objects, *folders}):
            key = name.removeprefix(f"{bucket}/")
            if name.startswith(f"{bucket}/{prefix}") and first <= key < query.get("endOffset", key + "~"):
                folder, found, _ = key[len(prefix) :].partition(delimiter) if delimiter else ("", "", "")
                entries[prefix + folder + found if found else key] = None if found else name
        page = list(entries)[: min(int(query.get("maxResults", _MAX_PAGE)), _MAX_PAGE)]
        listing = {
            "items": [self._describe(entries[key]) for key in page if entries[key]],
            "prefixes": [key for key in page if not entries[key]],
            "nextPageToken": list(entries)[len(page)] if len(page) < len(entries) else None,
        }
        return {"kind": "storage#objects", **{field: value for field, value in listing.items() if value}}

    def _download(self, request, wanted):
        data = self.objects[request.name]
        headers = {"x-goog-generation": self.generation(request.name), "x-goog-metageneration": "1"}
        if not wanted:
            request.byte_range = (0, len(data))
            return 200, {**headers, "x-goog-hash": f"crc32c={self._describe(request.name)['crc32c']}"}, data
        first, last = wanted.removeprefix("bytes=").split("-")
        start = int(first) if first else max(len(data) - int(last), 0)
        end = min(int(last) + 1, len(data)) if first and last else len(data)
        if start >= len(data):
            raise Refusal(416, "The requested range cannot be satisfied.")
        request.byte_range = (start, end)
        return 206, {**headers, "Content-Range": f"bytes {start}-{end - 1}/{len(data)}"}, data[start:end]

    def _upload(self, request, query, headers, body):
        bucket = request.name.partition("/")[0]
        if "upload_id" in query:
            request.name, conditions, received = self._uploads[int(query["upload_id"])]
            if request.method == "DELETE":
                return 499, {}, b""
            start, total = re.fullmatch(r"bytes (?:(\d+)-\d+|\*)/(.+)", headers["Content-Range"]).groups()
            start = int(start or len(received))
            is_last = total == str(start + len(body))
            if start > len(received) or (not is_last and 0 < len(body) < _UPLOAD_UNIT):
                raise Refusal(400, f"A part must follow the one before, and have {_UPLOAD_UNIT} bytes or be the last.")
            received += body[len(received) - start : None if is_last else len(body) - len(body) % _UPLOAD_UNIT]
            if not is_last:
                return 308, {"Range": f"bytes=0-{len(received) - 1}"} if received else {}, b""
            query, body = conditions, received
        elif query["uploadType"] == "resumable":
            request.name = f"{bucket}/{query.get('name') or json.loads(body)['name']}"
            self._uploads.append((request.name, query, bytearray()))
            session = f"/upload/storage/v1/b/{bucket}/o?upload_id={len(self._uploads) - 1}"
            return 200, {"Location": (f"https://{HOST}" if headers["Host"] == HOST else self.url) + session}, b""
        elif query["uploadType"] == "multipart":
            newline = b"\r\n" if body.partition(b"\n")[0].endswith(b"\r") else b"\n"
            parts = (newline + body).split(newline + b"--" + headers.get_boundary().encode())[1:3]
            description, body = (part.partition(newline * 2)[2] for part in parts)
            request.name = f"{bucket}/{json.loads(description)['name']}"
        self.check_generation(request.name, query)
        self.put(request.name, body)
        return 200, {}, self._describe(request.name)


def _encoded(answer, *request):
    try:
        status, headers, body = answer(*request)
    except Refusal as refusal:
        status, message = refusal.args
        headers, body = {}, {"error": {"code": status, "message": message}} if message else b""
    if isinstance(body, dict):
        return status, {**headers, "Content-Type": "application/json"}, json.dumps(body).encode()
    return status, headers, body


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_CONNECT(self):
        is_grpc = "grpc" in self.headers.get("User-Agent", "")
        state = self.server.gcs.grpc if is_grpc else "up"
        if state != "up":
            self.server.gcs.requests.append(Request("CONNECT", self.path))
        if self.path != f"{HOST}:443" or state == "refused":
            self.send_error(403)
            return
        self.close_connection = True
        if state == "silent":
            self.rfile.read()
            return
        self.send_response(200)
        self.end_headers()
        if is_grpc:
            self._relay_grpc()
        else:
            with self.server.tls.wrap_socket(self.connection.dup(), server_side=True) as secure:
                _Handler(secure, self.client_address, self.server)

    def _relay_grpc(self):
        with socket.create_connection(("127.0.0.1", self.server.grpc_port)) as server:
            server.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            other = {server: self.connection, self.connection: server}
            while data := (ready := select.select(list(other), [], [])[0][0]).recv(2**16):
                other[ready].sendall(data)

    def _answer(self, body):
        # Plain HTTP is what a client takes for an emulator.
        if isinstance(self.connection, ssl.SSLSocket) and "Authorization" not in self.headers:
            raise Refusal(401, "Anonymous caller does not have storage.objects.get access.")
        return self.server.gcs.answer(self.command, self.path, self.headers, body)

    def _serve(self):
        length = int(self.headers.get("Content-Length", 0))
        if len(sent := self.rfile.read(length)) < length:
            return  # The client died, and half an upload stores nothing.
        status, headers, body = _encoded(self._answer, sent)
        self.send_response(status)
        for name, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_DELETE = _serve

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError | ssl.SSLEOFError):
            super().handle_error(request, client_address)


@contextmanager
def fake_gcs():
    """Inside the block, this process and its children use the stand-in. Give `env` to any other process."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        server = stack.enter_context(_Server(("127.0.0.1", 0), _Handler))
        server.gcs, server.tls = FakeGcs(f"127.0.0.1:{server.server_port}", folder), server_context(folder)
        stack.enter_context(in_this_process(server.gcs.env))
        server.grpc_port = stack.enter_context(grpc_server(server.gcs))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)
        stack.callback(close_clients)
        yield server.gcs
