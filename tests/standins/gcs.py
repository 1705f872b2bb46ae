"""Cloud Storage on loopback: as much of its JSON API as gcsfs, google-cloud-storage and tensorstore use."""

import base64
import hashlib
import itertools
import json
import os
import re
import sys
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import parse_qsl, unquote, urlsplit

import fsspec.config
import google_crc32c

_ROUTE = re.compile(
    r"(?:/download|/upload)?/storage/v1/b/(?P<bucket>[^/]+)(?P<objects>/o(?:/(?P<key>[^/]+))?)?"
    r"(?:/(?P<verb>rewriteTo|copyTo|moveTo)(?:/b/(?P<to_bucket>[^/]+))?/o/(?P<to_key>[^/]+))?/?"
)
_ANONYMOUS = {"token": "anon"}
_TIME = "2025-01-01T00:00:00.000Z"


@dataclass
class Request:
    method: str
    name: str
    """'bucket/key', or 'bucket'."""
    byte_range: tuple[int, int] | None = None
    """The start and the exclusive end of what a download was sent. None for any other request."""


class _Refusal(Exception):
    """A status and a message."""


class FakeGcs:
    def __init__(self, address):
        self.url = f"http://{address}"
        self.objects = {}
        """'bucket/key' -> bytes."""
        self.buckets = {"bucket"}
        """`put` adds to these. Any other bucket does not exist."""
        self.read_only = set()
        """Buckets that answer every change with 403."""
        self.requests = []
        self.env = {
            "STORAGE_EMULATOR_HOST": self.url,
            "TENSORSTORE_GCS_HTTP_URL": self.url,
            # Without these two, Orbax and gcsfs ask Google over gRPC what kind of bucket this is.
            "TENSORSTORE_GCS_BACKEND": "gcs",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
            "EPATH_USE_TF": "false",
            "FSSPEC_GCS": json.dumps(_ANONYMOUS),
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "stand-in",
            # A file that can't exist ends the search for credentials before it finds the developer's own.
            "GOOGLE_APPLICATION_CREDENTIALS": f"{os.devnull}/none",
            "GOOGLE_CLOUD_PROJECT": "stand-in",
            "GCE_METADATA_HOST": address,
            "GCE_METADATA_ROOT": address,
            "GCE_METADATA_IP": address,
            "no_proxy": "127.0.0.1,localhost",
        }
        self._lock = threading.RLock()
        self._numbers = itertools.count(2)
        self._generations = {}
        self._uploads = {}

    def put(self, name, data):
        with self._lock:
            self.buckets.add(name.partition("/")[0])
            self.objects[name] = bytes(data)
            self._generations[name] = next(self._numbers)

    def bytes_sent(self, name):
        return sum(end - start for start, end in self.ranges(name))

    def ranges(self, name):
        return [request.byte_range for request in self.requests if request.name == name and request.byte_range]

    def answer(self, method, target, headers, body):
        """The status, the headers and a body of bytes or JSON."""
        url = urlsplit(target)
        query = dict(parse_qsl(url.query))
        if not (route := _ROUTE.fullmatch(url.path)):
            raise _Refusal(404, f"Not Found: {url.path}")
        bucket, key = unquote(route["bucket"]), unquote(route["key"] or query.get("name", ""))
        name = f"{bucket}/{key}" if key else bucket
        request = Request(method, name)
        with self._lock:
            self.requests.append(request)
            self._check_bucket(unquote(route["to_bucket"] or bucket), changes=method != "GET")
            if url.path.startswith("/upload"):
                return self._upload(request, query, headers, body)
            if not key and method == "GET":
                return 200, {}, self._list(bucket, query) if route["objects"] else {"name": bucket}
            if name not in self.objects:
                raise _Refusal(404, f"No such object: {name}")
            self._check_generation(name, query)
            if route["verb"]:
                copy = f"{unquote(route['to_bucket'] or bucket)}/{unquote(route['to_key'])}"
                self.put(copy, self.objects.pop(name) if route["verb"] == "moveTo" else self.objects[name])
                return 200, {}, {**self._describe(copy), "done": True, "resource": self._describe(copy)}
            if method == "DELETE":
                del self.objects[name]
                return 204, {}, b""
            if query.get("alt") == "media":
                return self._download(request, headers.get("Range"))
            return 200, {}, self._describe(name)

    def _check_bucket(self, bucket, changes):
        if bucket not in self.buckets:
            raise _Refusal(404, "The specified bucket does not exist.")
        if changes and bucket in self.read_only:
            raise _Refusal(403, "Permission 'storage.objects.create' denied on resource (or it may not exist).")

    def _generation(self, name):
        return str(self._generations.get(name, 1) if name in self.objects else 0)

    def _check_generation(self, name, query):
        generation = self._generation(name)
        if query.get("ifGenerationMatch", generation) != generation:
            raise _Refusal(412, "At least one of the pre-conditions you specified did not hold.")
        if query.get("ifGenerationNotMatch") == generation:
            raise _Refusal(304, "")

    def _describe(self, name):
        bucket, _, key = name.partition("/")
        data = self.objects[name]
        return {
            "kind": "storage#object",
            "bucket": bucket,
            "name": key,
            "size": str(len(data)),
            "generation": self._generation(name),
            "metageneration": "1",
            "etag": self._generation(name),
            "timeCreated": _TIME,
            "updated": _TIME,
            "md5Hash": base64.b64encode(hashlib.md5(data).digest()).decode(),
            "crc32c": base64.b64encode(google_crc32c.Checksum(data).digest()).decode(),
        }

    def _list(self, bucket, query):
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter")
        first = max(query.get("startOffset", ""), query.get("pageToken", ""))
        entries = {}
        for name in sorted(self.objects):
            key = name.removeprefix(f"{bucket}/")
            if name.startswith(f"{bucket}/{prefix}") and first <= key < query.get("endOffset", key + "~"):
                folder, found, _ = key[len(prefix) :].partition(delimiter) if delimiter else ("", "", "")
                entries[prefix + folder + found if found else key] = None if found else name
        page = list(entries)[: int(query.get("maxResults", 1000))]
        listing = {
            "items": [self._describe(entries[key]) for key in page if entries[key]],
            "prefixes": [key for key in page if not entries[key]],
            "nextPageToken": list(entries)[len(page)] if len(page) < len(entries) else None,
        }
        return {"kind": "storage#objects", **{field: value for field, value in listing.items() if value}}

    def _download(self, request, wanted):
        data = self.objects[request.name]
        headers = {"x-goog-generation": self._generation(request.name), "x-goog-metageneration": "1"}
        if not wanted:
            request.byte_range = (0, len(data))
            return 200, headers, data
        first, last = wanted.removeprefix("bytes=").split("-")
        start = int(first) if first else max(len(data) - int(last), 0)
        end = min(int(last) + 1, len(data)) if first and last else len(data)
        if start >= len(data):
            raise _Refusal(416, "The requested range cannot be satisfied.")
        request.byte_range = (start, end)
        return 206, {**headers, "Content-Range": f"bytes {start}-{end - 1}/{len(data)}"}, data[start:end]

    def _upload(self, request, query, headers, body):
        bucket = request.name.partition("/")[0]
        if "upload_id" in query:
            request.name, conditions, received = self._uploads[query["upload_id"]]
            if request.method == "DELETE":
                return 499, {}, b""
            received += body
            if headers["Content-Range"].rpartition("/")[2] != str(len(received)):
                return 308, {"Range": f"bytes=0-{len(received) - 1}"}, b""
            query, body = conditions, received
        elif query["uploadType"] == "resumable":
            request.name = f"{bucket}/{query.get('name') or json.loads(body)['name']}"
            number = str(next(self._numbers))
            self._uploads[number] = (request.name, query, bytearray())
            return 200, {"Location": f"{self.url}/upload/storage/v1/b/{bucket}/o?upload_id={number}"}, b""
        elif query["uploadType"] == "multipart":
            newline = b"\r\n" if body.partition(b"\n")[0].endswith(b"\r") else b"\n"
            parts = (newline + body).split(newline + b"--" + headers.get_boundary().encode())[1:3]
            description, body = (part.partition(newline * 2)[2] for part in parts)
            request.name = f"{bucket}/{json.loads(description)['name']}"
        self._check_generation(request.name, query)
        self.put(request.name, body)
        return 200, {}, self._describe(request.name)


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _serve(self):
        length = int(self.headers.get("Content-Length", 0))
        if len(sent := self.rfile.read(length)) < length:
            return  # The client died, and half an upload stores nothing.
        try:
            status, headers, body = self.server.gcs.answer(self.command, self.path, self.headers, sent)
        except _Refusal as refusal:
            status, message = refusal.args
            headers, body = {}, {"error": {"code": status, "message": message}} if message else b""
        if isinstance(body, dict):
            headers, body = {**headers, "Content-Type": "application/json"}, json.dumps(body).encode()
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
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


@contextmanager
def fake_gcs():
    """Inside the block, this process and its children use the stand-in. Give `env` to any other process."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.gcs = FakeGcs(f"127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            # fsspec has read its variables already.
            with mock.patch.dict(os.environ, server.gcs.env), mock.patch.dict(fsspec.config.conf, gcs=_ANONYMOUS):
                yield server.gcs
        finally:
            server.shutdown()
