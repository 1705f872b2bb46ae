"""A Databricks workspace on loopback, for MLflow's own client: Unity Catalog, and a real server for the tracking.

It refuses what MLflow's source and Databricks' documentation say that a workspace refuses.
"""

import json
import os
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest import mock
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import requests
from mlflow.exceptions import MlflowException
from mlflow.utils._unity_catalog_oss_utils import parse_model_name

USER = "me@example.com"
TOKEN = "dapi-stand-in"
SCHEMA = "main.models"

_CATALOG = "/api/2.0/mlflow/unity-catalog/"


class _Refusal(Exception):
    """A status, an error code and a message."""


def _invalid(message):
    return _Refusal(400, "INVALID_PARAMETER_VALUE", message)


def _absent(what):
    return _Refusal(404, "RESOURCE_DOES_NOT_EXIST", f"{what} does not exist.")


def _model_in(search):
    try:
        return parse_model_name(search).lower()
    except MlflowException as error:
        raise _invalid(error.message) from None


class Workspace:
    def __init__(self, url, tracking_url):
        self.url, self._tracking_url = url, tracking_url
        self.models = {}
        """Each model's versions, by its full name."""
        self.files = {}
        self.unwritable = ()
        """Paths below which an upload fails."""

    def answer(self, method, target, body):
        url = urlsplit(target)
        if url.path.startswith("/signed/"):
            return self._signed(method, unquote(url.path.removeprefix("/signed")), body)
        fields = dict(parse_qsl(url.query)) | json.loads(body or "{}")
        if url.path == "/api/2.0/preview/scim/v2/Me":
            return {"userName": USER}
        if url.path.startswith("/api/2.0/fs/"):
            return self._files(unquote(url.path.removeprefix("/api/2.0/fs/")), fields)
        if url.path.startswith(_CATALOG):
            return self._catalog(url.path.removeprefix(_CATALOG), fields)
        return self._tracking(method, target, fields if body else None)

    def _tracking(self, method, target, fields):
        if not re.match(r"/api/2\.0/mlflow/(experiments|runs|metrics|logged-models)\b", target):
            raise _Refusal(404, "ENDPOINT_NOT_FOUND", target)
        if target.endswith("/experiments/create") and not fields["name"].startswith("/"):
            raise _invalid("The name of an experiment must be an absolute path in the workspace.")
        if target.endswith("/logged-models/search") and "source_run_id" in fields.get("filter", ""):
            raise _invalid("Logged models can't be filtered by source_run_id.")
        if target.endswith("/logged-models/search"):
            fields["max_results"] = 1
        answer = requests.request(method, self._tracking_url + target, json=fields, timeout=60)
        if not answer.ok:
            raise _Refusal(answer.status_code, answer.json()["error_code"], answer.json()["message"])
        # A workspace has its own protocol for artifacts. Here they go straight to the server.
        artifacts = f"{self._tracking_url}/api/2.0/mlflow-artifacts/artifacts/"
        return json.loads(answer.text.replace("mlflow-artifacts:/", artifacts))

    def _catalog(self, call, fields):
        if call.startswith("registered-models:is-"):
            return {}
        if call == "registered-models/search":
            return {"registered_models": [{"name": name} for name in self.models]}
        name = _model_in(fields.get("filter", "") if call.endswith("/search") else f"name = '{fields['name']}'")
        if call == "registered-models/create":
            if not name.startswith(f"{SCHEMA}."):
                raise _Refusal(404, "SCHEMA_DOES_NOT_EXIST", f"Schema '{name.rpartition('.')[0]}' does not exist.")
            if name in self.models:
                raise _Refusal(400, "RESOURCE_ALREADY_EXISTS", f"{name} exists.")
            self.models[name] = []
        if name not in self.models:
            raise _absent(name)
        if call in ("registered-models/create", "registered-models/get"):
            return {"registered_model": {"name": name}}
        return self._version(call.removeprefix("model-versions/"), name, fields)

    def _version(self, call, name, fields):
        versions = self.models[name]
        if call == "search":  # One to a page.
            at = int(fields.get("page_token") or 0)
            more = {"next_page_token": str(at + 1)} if at + 1 < len(versions) else {}
            return {"model_versions": versions[at : at + 1], **more}
        if call == "create":
            if any(re.search(r"[.,=/:-]", tag["key"]) for tag in fields.get("tags", [])):
                raise _invalid("The key of a tag has a reserved character.")
            kept = {key: fields[key] for key in ("source", "run_id", "tags", "model_id") if key in fields}
            versions.append(kept | {"name": name, "version": str(len(versions) + 1), "status": "PENDING_REGISTRATION"})
            return {"model_version": versions[-1]}
        if not 0 < int(fields["version"]) <= len(versions):
            raise _absent(f"Version {fields['version']} of {name}")
        version = versions[int(fields["version"]) - 1]
        if call == "finalize":
            version["status"] = "READY"
        return {
            "finalize": {"model_version": version},
            "get": {"model_version": version},
            "generate-temporary-credentials": {"credentials": {"storage_mode": "DEFAULT_STORAGE"}},
            "get-download-uri": {"artifact_uri": f"gs://the-catalogs-own/{name}/{version['version']}"},
        }[call]

    def _files(self, call, fields):
        if call.startswith("create-"):
            return {"url": f"{self.url}/signed{quote(fields['path'])}"}
        folder = call.removeprefix("directories").rstrip("/") + "/"
        entries = {path.removeprefix(folder).partition("/")[:2] for path in self.files if path.startswith(folder)}
        if not entries:
            raise _Refusal(404, "NOT_FOUND", f"{folder} is no folder.")
        sizes = {name: len(self.files.get(folder + name, b"")) for name, _ in entries}
        listed = [
            {"path": folder + name, "is_directory": bool(more), "file_size": sizes[name]} for name, more in entries
        ]
        return {"contents": listed}

    def _signed(self, method, path, body):
        if method == "GET":
            return self.files[path]
        if path.startswith(self.unwritable):
            raise _invalid("The upload was cut.")
        self.files[path] = body
        return b""


class _Handler(BaseHTTPRequestHandler):
    def _serve(self):
        status, sent = 200, self.rfile.read(int(self.headers.get("Content-Length", 0)))
        try:
            if not self.path.startswith("/signed/") and self.headers["Authorization"] != f"Bearer {TOKEN}":
                raise _Refusal(401, "UNAUTHENTICATED", "There is no valid token.")
            body = self.server.workspace.answer(self.command, self.path, sent)
        except _Refusal as refusal:
            status, code, message = refusal.args
            body = {"error_code": code, "message": message}
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("x-databricks-org-id", "1")
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST = do_PUT = do_PATCH = _serve

    def log_message(self, *_):
        pass


@contextmanager
def fake_databricks(tracking_url):
    """Inside the block, the URI `databricks` is this workspace."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.workspace = Workspace(f"http://127.0.0.1:{server.server_port}", tracking_url)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        others = {name: value for name, value in os.environ.items() if not name.startswith("DATABRICKS_")}
        login = {"DATABRICKS_HOST": server.workspace.url, "DATABRICKS_TOKEN": TOKEN, "DATABRICKS_AUTH_TYPE": "pat"}
        try:
            with mock.patch.dict(os.environ, others | login, clear=True):
                yield server.workspace
        finally:
            server.shutdown()
