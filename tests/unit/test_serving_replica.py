"""The replica and the command around it, with stand-ins for the gang and for Serve's controller. No cluster."""

import asyncio
import os
import threading
from concurrent.futures import Future
from pickle import dumps
from types import SimpleNamespace
from unittest.mock import MagicMock, Mock

import pytest
import ray
from ray.serve.config import ProxyLocation
from starlette.requests import Request as HttpRequest

import tpu_ray
from pipelines import serve as command
from pipelines.serving import application, hosted, instance, replica, routes
from pipelines.serving.engine import Engine
from pipelines.serving.lease import Lease
from pipelines.serving.loading import StoredModel
from pipelines.serving.request import Request
from pipelines.serving.vocabulary import Bytes
from tests.unit.test_stored_model import write_version_1
from tpu_ray.core.errors import InputError
from tpu_ray.gang.calls import PendingCall
from tpu_ray.tracking.terminal import Terminal

HEAD = "192.0.2.1"


def test_clients_that_hang_up_leave_no_call_behind_and_the_loop_stays_free(tmp_path, monkeypatch):
    calls, threads = [], set()

    def submit(function, decoder, step, **__):
        threads.add(threading.current_thread())
        future = Future()
        future.set_running_or_notify_cancel()
        calls.append((step, future))
        return PendingCall(future, lambda: None)

    write_version_1(tmp_path)
    monkeypatch.setattr(tpu_ray, "reserve", lambda *_, **__: Mock(submit=submit))
    monkeypatch.setattr(hosted, "upload", Mock())
    engine = Engine(hosted.OnSlice(StoredModel.open(str(tmp_path)), "v4-8", {}, ship=True))

    async def submitted(count):
        while len(calls) < count:
            await asyncio.sleep(0.001)

    async def clients():
        for _ in range(10):
            impatient = asyncio.create_task(engine.finish([Request("a").generation(Bytes(), 40)]))
            await submitted(1)
            await asyncio.sleep(0)
            impatient.cancel()
        generation = Request("b", 1).generation(Bytes(), 40)
        patient = asyncio.create_task(engine.finish([generation]))
        calls[0][1].set_result([dumps(list(b"x"))])
        await submitted(2)
        calls[1][1].set_result([dumps(list(b"y"))])
        await patient
        assert (generation.text, [[feed.tokens for feed in step.feeds] for step, _ in calls]) == ("y", [[[97]], [[98]]])

    asyncio.run(asyncio.wait_for(clients(), 20))
    assert threading.current_thread() not in threads


def test_a_body_that_never_ends_gets_408(monkeypatch):
    monkeypatch.setattr(routes, "_BODY_TIMEOUT_S", 0.01)
    http = HttpRequest({"type": "http", "method": "POST", "path": "/"}, asyncio.Event().wait)
    answer = asyncio.run(asyncio.wait_for(routes.Routes(Mock(), ["model"]).answer(http), 20))
    assert (answer.status_code, b"had not all arrived" in answer.body) == (408, True)


def test_each_new_failure_of_a_replacement_is_printed(monkeypatch, capsys):
    with Lease.held() as lease:

        def states():
            for reason in ("slice busy", "slice busy", "slice gone"):
                lease.leave_failure(InputError(reason))
                yield "UNHEALTHY"
            yield from ("RUNNING", None)

        monkeypatch.setattr(application, "state", Mock(side_effect=states()))
        monkeypatch.setattr(command, "_POLL_S", 0)
        command._follow("model", lease, Terminal())
    printed = capsys.readouterr()
    assert (printed.err.count("slice busy"), printed.err.count("slice gone")) == (1, 1)
    assert "answers again" in printed.out


def test_a_replica_that_cannot_see_the_lease_deletes_nothing_and_the_command_says_why(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(replica, "_end_with_owner", watcher := Mock())
    with pytest.raises(InputError) as refusal:
        asyncio.run(replica.Replica.__init__(Mock(), Mock(), ["model"], Lease(tmp_path / "elsewhere"), "model"))
    watcher.assert_not_called()

    monkeypatch.setattr(application, "serve", serve := Mock())
    deployment = SimpleNamespace(message=f"Traceback:\nInputError: {refusal.value}")
    serve.status().applications = {"model": SimpleNamespace(deployments={"model": deployment})}
    with Lease.held() as lease:
        lease.require_shared()
        assert "another user, or have a /tmp" in str(application._why_not_started("model", lease))
        deployment.message = "ImportError"
        assert application._why_not_started("model", lease) is None


def url_of_serve(monkeypatch, host, location, here, *, is_old=False):
    options = SimpleNamespace(host=host, port=8000, root_path="", location=location if is_old else None)
    controller = SimpleNamespace(get_http_config=Mock(remote=lambda: options))
    if not is_old:
        controller.get_proxy_location = Mock(remote=lambda: location)
    nodes = [
        {"NodeID": "head", "Alive": True, "NodeManagerAddress": HEAD, "Resources": {"node:__internal_head__": 1}},
        {"NodeID": "worker", "Alive": True, "NodeManagerAddress": "192.0.2.2", "Resources": {}},
    ]
    monkeypatch.setattr(ray, "get_actor", lambda *_, **__: controller)
    monkeypatch.setattr(ray, "get", lambda value, timeout: value)
    monkeypatch.setattr(ray, "nodes", lambda: nodes)
    monkeypatch.setattr(ray, "get_runtime_context", lambda: Mock(get_node_id=lambda: here))
    with instance.serve_instance(host, None) as url:
        return url


@pytest.mark.parametrize("is_old", [False, True])
def test_the_url_of_a_running_serve_works_from_this_node_or_is_refused(monkeypatch, is_old):
    for host, location, here, expected in (
        ("127.0.0.1", ProxyLocation.HeadOnly, "head", "127.0.0.1"),
        ("127.0.0.1", ProxyLocation.EveryNode, "worker", "127.0.0.1"),
        ("0.0.0.0", ProxyLocation.HeadOnly, "worker", HEAD),
    ):
        assert url_of_serve(monkeypatch, host, location, here, is_old=is_old) == f"http://{expected}:8000"
    with pytest.raises(InputError, match=f"only on the loopback of its head, {HEAD}"):
        url_of_serve(monkeypatch, "127.0.0.1", ProxyLocation.HeadOnly, "worker", is_old=is_old)


def test_a_serve_that_is_started_here_listens_on_this_node_too(monkeypatch):
    running = SimpleNamespace(host="127.0.0.1", port=8000, root_path="")
    monkeypatch.setattr(instance, "serve_http_options", Mock(side_effect=[None, running]))
    monkeypatch.setattr(instance, "serve_only_listens_at", lambda: None)
    monkeypatch.setattr(instance, "afterwards", MagicMock())
    monkeypatch.setattr(instance, "serve", serve := Mock())
    with instance.serve_instance(None, 0):
        assert serve.start.call_args.kwargs["proxy_location"] == "EveryNode"
