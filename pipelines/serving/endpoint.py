"""From a model's URI to an HTTP endpoint."""

import atexit
import json
import re
import urllib.error
import urllib.request
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any, Self

import ray

from pipelines.serving.lease import Lease
from pipelines.serving.source import ModelSource
from tpu_ray.app import SliceShape, cluster_for, find_cluster, joined, resolve_slice
from tpu_ray.core import InputError

_ROUTE = re.compile(r"/|(/[A-Za-z0-9_][A-Za-z0-9_.-]*)+")
_ANSWER_TIMEOUT_S = 600
_MIN_POD = "v4-8"


class Endpoint:
    """What `serve` gives. `url` takes requests until `close`, or until this process ends."""

    def __init__(self, url: str, name: str, lease: Lease, resources: ExitStack) -> None:
        self.url, self.name, self._lease, self._resources = url, name, lease, resources
        atexit.register(self.close)

    def generate(self, prompt: str, max_new_tokens: int | None = None) -> str:
        """One request over HTTP. Gives the text that follows the prompt."""
        body = json.dumps({"prompt": prompt, "max_new_tokens": max_new_tokens}).encode()
        request = urllib.request.Request(self.url, body, {"Content-Type": "application/json"})
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with direct.open(request, timeout=_ANSWER_TIMEOUT_S) as response:
                return str(json.load(response)["text"])
        except urllib.error.HTTPError as error:
            if error.code in (400, 413):
                raise InputError(json.load(error)["error"]) from None
            error.add_note(error.read().decode(errors="replace"))
            raise

    def close(self) -> None:
        atexit.unregister(self.close)
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Endpoint {self.url}>"


def serve(
    model: str | Path,
    *,
    tracking_uri: str | None = None,
    slice: str | None = None,
    cluster: str = "auto",
    host: str | None = None,
    port: int | None = None,
    route: str | None = None,
    env: dict[str, str] | None = None,
    skip_checks: list[str] | None = None,
    timeouts: dict[str, float] | None = None,
) -> Endpoint:
    """Returns once the model answers. The arguments are the command's options, and docs/serving.md explains them."""
    say = partial(print, flush=True)
    source = ModelSource(str(model), tracking_uri, slice, env, skip_checks, timeouts)
    shape = source.shape
    if port is not None and port not in range(2**16):
        raise InputError(f"The port must be from 0 to 65535, not {port}.")
    if route is not None and not _ROUTE.fullmatch(route):
        raise InputError(f"The route must be a path such as /my-model, not {route!r}.")

    with ExitStack() as resources:
        lease = resources.enter_context(Lease.held())
        fetched = source.fetch(lease.folder)
        try:
            from pipelines.serving.application import application, serve_kept_quiet
            from pipelines.serving.instance import serve_instance
        except ModuleNotFoundError as error:
            raise InputError(f'Serving needs Ray Serve, which lacks {error.name}: pip install ".[serve]"') from None

        _connect(resources, cluster, shape, say)
        resources.enter_context(serve_kept_quiet())
        url = resources.enter_context(serve_instance(host, port))
        route = route or "/" + re.sub(r"[^A-Za-z0-9_.-]", "-", source.names[0])
        say(f"Loading the model {f'onto a {shape.name}' if shape else 'on the CPU'}")
        name = resources.enter_context(application(fetched.load, source.names, lease, route))
        return Endpoint(url + route, name, lease, resources.pop_all())


def _connect(resources: ExitStack, cluster: str, shape: SliceShape | None, say: Callable[[str], Any]) -> None:
    if ray.is_initialized():
        if cluster not in ("auto", ray.get_runtime_context().gcs_address):
            raise InputError("This process is already connected to Ray. Leave out `cluster`, or call ray.shutdown().")
    elif shape:
        resources.enter_context(cluster_for(cluster, shape, say))
    elif address := find_cluster(cluster):
        resources.enter_context(joined(address))
    else:
        # An emulated pod is a Ray that stays on loopback and leaves this machine's chips alone.
        say("Starting a Ray of its own, on this machine's CPU")
        resources.enter_context(cluster_for("emulate", resolve_slice(_MIN_POD), lambda _: None))


def build_app(args: dict[str, Any]) -> Any:
    """For `import_path` in a Serve config file. `args` has `model`, and any of `serve`'s arguments for the model."""
    from pipelines.serving.application import deployment

    known = [field.name for field in fields(ModelSource)]
    if "model" not in args or args.keys() - set(known):
        raise InputError(f"args takes {', '.join(known)}, and needs model. It has: {', '.join(args) or 'nothing'}.")
    source = ModelSource(**args)
    return deployment({}).bind(source.load, source.names)
