"""From a training run to an HTTP answer. All share one cluster and, as its users would, one Ray Serve."""

import asyncio
import json
import os
import re
import runpy
import shlex
import signal
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit
from uuid import uuid4

import psutil
import pytest
import ray

import tpu_ray
from pipelines.serve import serve
from tests.greedy import checkpoints_own
from tests.pod.commands import REPOSITORY
from tests.pod.pods import live_placement_groups
from tests.waiting import wait_until
from tpu_ray.cluster.ray_internals import serve_http_options
from tpu_ray.core.errors import InputError
from tpu_ray.deploy.connect import joined

PROMPTS = ["import ", "d", "    def __init__(", "# The é", "class Reader:\n    def read(self):\n        ret"]
COUNT = 8
EXAMPLE = REPOSITORY / "docs/examples/serve/on_slice.py"


def post(url, body, method="POST"):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with direct.open(urllib.request.Request(url, data, method=method), timeout=120) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def ask(url, prompt):
    status, answer = post(url, {"prompt": prompt, "max_new_tokens": COUNT})
    return json.loads(answer)["text"] if status == 200 else status


def url_of(command):
    return command.wait_for(lambda: re.search(r"^Serving .* at (\S+) ", command.stdout, re.M))[1]


def applications():
    from ray import serve

    return {name: found.status.value for name, found in serve.status().applications.items()}


@pytest.fixture(scope="module")
def owner(new_user):
    return new_user()


@pytest.fixture(scope="module")
def trained(owner, v4_8):
    job = ("slice=v4-8", f"cluster={v4_8}", "train.sharding=fsdp", "train.steps=80", "checkpoint.every=80")
    return owner.pipeline(*job, "train.eval_batches=0", "register.name=served").finish()


@pytest.fixture(scope="module")
def served(owner, trained, two_v4_16):
    """The command that the run printed. It starts Serve."""
    arguments = shlex.split(trained.summary["serve_command"])[1:]
    command = owner.python(*arguments, "--port", "0", env={"RAY_ADDRESS": two_v4_16, "MLFLOW_TRACKING_URI": ""})
    with joined(two_v4_16):
        yield command
        command.process.terminate()
        command.process.wait(60)


@pytest.fixture(scope="module")
def expected(trained, served):
    texts = checkpoints_own(trained, PROMPTS, COUNT)
    assert len(set(texts)) > 2, "a model that writes the same after any prompt would prove little"
    return texts


@pytest.fixture(scope="module")
def url(served, expected):
    return url_of(served)


def test_the_run_names_its_model_which_belongs_to_its_mlflow_run(owner, trained, expected):
    import mlflow.pyfunc

    summary, client = trained.summary, owner.mlflow()
    assert summary["model_uri"] == "models:/served/1"
    assert "[register] models:/served/1" in trained.stdout
    assert summary["serve_command"] in trained.stdout
    version = client.get_model_version("served", "1")
    assert version.run_id == summary["mlflow_run_id"]
    [output] = client.get_run(version.run_id).outputs.model_outputs
    assert (version.source, output.step) == (f"models:/{output.model_id}", 80)
    model = mlflow.pyfunc.load_model(client.get_model_version_download_uri("served", "1"))
    assert (model.metadata.run_id, model.metadata.signature.inputs.input_types()[0].name) == (version.run_id, "string")
    assert model.predict(PROMPTS, {"max_new_tokens": COUNT}) == expected


def test_the_answers_are_the_checkpoints_own_on_loopback_with_no_chip_taken(url, expected):
    assert [ask(url, prompt) for prompt in PROMPTS] == expected
    assert url.endswith("/served")
    listening = [own.laddr for own in psutil.net_connections() if own.status == "LISTEN"]
    assert {address.ip for address in listening if address.port == urlsplit(url).port} == {"127.0.0.1"}
    wait_until(lambda: ray.available_resources().get("TPU") == ray.cluster_resources()["TPU"], 10)


def test_bad_requests_get_a_4xx_that_says_why(url, expected):
    for body, status, cause in (
        (b"{prompt", 400, "not JSON"),
        ({"prompt": 3}, 400, "must be a string"),
        ({"prompt": "a", "max_new_tokens": -1}, 400, "above 0"),
        ({"prompt": "a", "max_new_tokens": 10**30}, 413, "at most 63"),
        ({"prompt": "a" * 64}, 413, "has 64 tokens"),
        ({"prompt": "a" * 5 * 2**20}, 413, "MiB"),
    ):
        answer = post(url, body)
        assert (answer[0], cause in json.loads(answer[1])["error"]) == (status, True), answer
    assert post(url, b"", "GET")[0] == 405
    assert ask(url, PROMPTS[0]) == expected[0]


def test_a_second_model_takes_over_neither_a_route_nor_serves_address(trained, url, expected):
    before = applications()
    for options, cause in (({"route": "/served"}, "is being used by"), ({"port": 9}, "already runs on this cluster")):
        with pytest.raises(InputError, match=cause):
            serve(trained.summary["model"], **options)
    assert applications() == before
    assert ask(url, PROMPTS[0]) == expected[0]


def test_a_slice_that_the_cluster_lacks_is_diagnosed_and_leaves_nothing_behind(trained, url):
    before = applications()
    with pytest.raises(tpu_ray.GangError, match="v5e-16"):
        serve(trained.summary["model"], slice="v5e-16", timeouts={"slice_join_s": 0})
    assert applications() == before


def test_every_request_is_answered_while_a_resumed_run_trains_and_recovers(owner, trained, two_v4_16, url, expected):
    job = ("slice=v4-16", f"cluster={two_v4_16}", f"resume={trained.folder}", "train.steps=84", "register.name=served")
    run = owner.pipeline(*job, "train.eval_batches=0", "fault=kill:host1:step83")
    answered_at = []
    while run.process.poll() is None:
        index = len(answered_at) % len(PROMPTS)
        assert ask(url, PROMPTS[index]) == expected[index]
        answered_at.append(time.time())
        time.sleep(0.05)  # Paces the load.
    summary = run.finish().summary
    assert (summary["restarts"], summary["model_uri"]) == (1, "models:/served/2")
    assert owner.mlflow().get_model_version("served", "2").run_id == trained.summary["mlflow_run_id"]
    [fault], restored = run.events("fault"), run.events("restored")[-1]
    assert any(fault["time"] < moment < restored["time"] for moment in answered_at)


def test_a_model_on_a_slice_answers_in_a_crowd_outlives_a_host_and_frees_the_slice(trained, url, expected):
    mark, before = uuid4().hex, applications()

    def runtimes():
        marked = [
            own for own in psutil.process_iter(["environ", "name"]) if mark in (own.info["environ"] or {}).values()
        ]
        return [own for own in marked if own.parent() in marked and own.info["name"].startswith("python")]

    with serve(trained.summary["model"], slice="v4-16", env={"MARK": mark}) as endpoint:
        assert len(live_placement_groups()) == 1
        with ThreadPoolExecutor(10) as crowd:
            assert list(crowd.map(lambda prompt: endpoint.generate(prompt, COUNT), PROMPTS * 2)) == expected * 2
        with pytest.raises(InputError, match="has 64 tokens"):
            endpoint.generate("a" * 64)
        # With no request under way, only the health check can tell.
        runtimes()[0].kill()
        wait_until(lambda: applications()[endpoint.name] != "RUNNING")
        wait_until(lambda: ask(endpoint.url, PROMPTS[0]) == expected[0], 120)
        assert len(live_placement_groups()) == 1
    assert not live_placement_groups()
    assert applications() == before
    assert ask(url, PROMPTS[0]) == expected[0]


def test_the_documented_deployment_keeps_one_order_and_a_free_event_loop(url, tmp_path):
    from ray import serve

    assert EXAMPLE.read_text() in (REPOSITORY / "docs/serving.md").read_text()
    example, entered, gate = runpy.run_path(str(EXAMPLE)), tmp_path / "entered", tmp_path / "gate"

    def note(model, number):
        model.seen = [*getattr(model, "seen", []), number]
        entered.touch()
        while not gate.exists():
            time.sleep(0.02)
        if number < 0:
            raise ValueError("negative")
        return model.answer(number), model.seen

    @serve.deployment(ray_actor_options={"num_cpus": 0}, max_ongoing_requests=16, graceful_shutdown_wait_loop_s=0.1)
    class Watched(example["OnSlice"].func_or_class):
        async def note(self, number):
            self.asked = getattr(self, "asked", 0) + 1
            return await (await asyncio.to_thread(self.gang.submit, note, self.model, number))

        async def peek(self):
            await self.check_health()
            return getattr(self, "asked", 0), os.getpid()

    handle = serve.run(Watched.bind("v4-16"), name="own", route_prefix="/own")
    try:
        assert post(url.replace("/served", "/own"), b"2") == (200, str(1023.0 * 1024))
        impatient = handle.note.remote(12)
        wait_until(entered.exists)
        calls = [handle.note.remote(number) for number in range(12)]
        wait_until(lambda: handle.peek.remote().result(timeout_s=30)[0] == 13)
        impatient.cancel()
        gate.touch()
        results = [call.result(timeout_s=60) for call in calls]
        assert all(first == second for first, second in results)
        assert [by_host[0][0] for by_host in results] == [number * 1023.0 * 512 for number in range(12)]
        assert sorted(max((by_host[0][1] for by_host in results), key=len)) == list(range(13))
        with pytest.raises(tpu_ray.GangError, match="negative"):
            handle.note.remote(-1).result(timeout_s=60)

        [group] = live_placement_groups()
        os.kill(handle.peek.remote().result(timeout_s=30)[1], signal.SIGKILL)
        wait_until(lambda: group["name"] not in [own["name"] for own in live_placement_groups()])
    finally:
        gate.touch()
        serve.delete("own")
    wait_until(lambda: not live_placement_groups())


def test_a_killed_command_takes_its_application_along(owner, trained, two_v4_16, url):
    before = applications()
    command = owner.python("-m", "pipelines.serve", trained.summary["model"], "--cluster", two_v4_16)
    assert urlsplit(url_of(command)).port == urlsplit(url).port
    command.process.kill()
    wait_until(lambda: applications() == before)


def test_ctrl_c_stops_the_serve_that_the_command_started_and_leaves_ray(served, url):
    served.process.send_signal(signal.SIGINT)
    served.finish(130)
    assert served.stderr == "Interrupted.\n"
    wait_until(lambda: serve_http_options() is None)
    assert all(node["Alive"] for node in ray.nodes())
