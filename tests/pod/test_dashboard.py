"""What Ray's state API, its metrics, its dashboard and MLflow's UI show of a gang."""

import os
import re
import signal
from contextlib import nullcontext

import numpy as np
import pytest
import ray
from playwright.sync_api import expect
from ray.util import state

import tpu_ray
from tests.pod.browser import CHROMIUM, needs_chromium, page_at
from tests.pod.scraping import exporting_often, scrape, scrape_when
from tests.standins.mlflow_server import mlflow_server
from tests.waiting import wait_until
from tpu_ray.cluster.local.registry import token_file
from tpu_ray.cluster.ray_internals import dashboard_url
from tpu_ray.gang import metrics

SLICE = "emulated-v4-16-0"
NAMES = [f"{SLICE} worker 0", f"{SLICE} worker 1"]
DEVICES = {(str(rank), f"cpu:{index}") for rank in range(2) for index in range(4)}
USED, PEAK, LIMIT = (f"device_memory_{name}_bytes" for name in ("used", "peak", "limit"))


@pytest.fixture(scope="module")
def pod():
    with exporting_often(), tpu_ray.emulate("v4-16") as pod:
        yield pod


def by_device(samples):
    return {(sample.labels["rank"], sample.labels["device"]): sample.value for sample in samples}


def live_actors():
    found = state.list_actors(filters=[("state", "=", "ALIVE"), ("class_name", "=", "HostActor")])
    return sorted(found, key=lambda actor: actor.name)


def task_names(job_id):
    return {task.name for task in state.list_tasks(filters=[("job_id", "=", job_id)], limit=10_000)}


def log_of(actor):
    return "".join(state.get_log(actor_id=actor.actor_id))


@pytest.fixture(scope="class")
def run(pod, new_user, tmp_path_factory):
    """Held before step 31, after one restart."""
    user = new_user()
    gate = user.folder / "gate"
    with mlflow_server(tmp_path_factory.mktemp("mlflow")) if CHROMIUM else nullcontext(user.tracking_uri) as uri:
        run = user.small_job(
            *("+slice=v4-16", f"cluster={pod.address}", f"mlflow.tracking_uri={uri}", "mlflow.run_name=rehearsal"),
            *("fault=kill:host1:step5", "checkpoint.every=30", "train.steps=32", "stall_timeout_s=600"),
            *(f"runtime.env.GATE={gate}", "runtime.env.GATE_STEP=31", "memory.every_s=0"),
            "train.compile_cache=false",
        )
        run.wait_for_step(30)
        run.job_id, run.tracking_uri = live_actors()[0].job_id, uri
        yield run
        gate.touch()
        run.finish()


class TestDuringThePipeline:
    def test_actors_calls_and_output_are_found_by_name(self, run):
        actors = live_actors()
        assert [actor.name for actor in actors] == NAMES
        workers = {node["NodeID"]: node["Labels"].get("ray.io/tpu-worker-id") for node in ray.nodes()}
        assert [workers[actor.node_id] for actor in actors] == ["0", "1"]
        wait_until(lambda: {"gather_briefly", "start", "device_memory", "train", "checksums"} <= task_names(run.job_id))
        assert not [name for name in task_names(run.job_id) if re.search(r"\.(poll|call|probe)$", name)]
        for rank, actor in enumerate(actors):
            pids = {event["pid"] for event in run.events("runtime_started") if event["rank"] == rank}
            printed = set(map(int, re.findall(r"compiled .* in (\d+)", log_of(actor))))
            assert printed
            assert printed <= pids

    def test_the_metrics_agree_with_the_runs_own_record(self, run):
        found = scrape_when(run.job_id, USED, step=30, restarts=1, slices=1)
        assert found["step_time_seconds"][0].value == run.events("step")[-1]["metrics"]["train/step_time_s"]
        assert set(found) == {"step", "step_time_seconds", "restarts", "slices", USED, PEAK, LIMIT}
        labels = {(s.labels["slice"], s.labels["emulated"]) for samples in found.values() for s in samples}
        assert labels == {(SLICE, "true")}
        assert by_device(found[LIMIT]) == dict.fromkeys(DEVICES, int(30.75 * 2**30))
        used = run.events("memory")[-1]["metrics"]["memory/bytes_used"]
        assert used > 0
        wait_until(lambda: sum(by_device(scrape_when(run.job_id, USED)[USED]).values()) == used, 30)

    @needs_chromium
    def test_the_ray_dashboard_in_a_browser(self, pod, run, tmp_path):
        with page_at(f"{dashboard_url()}/#/actors") as page:
            page.get_by_label("Authentication Token", exact=True).fill(token_file(pod.address).read_text())
            page.get_by_role("button", name="Submit").click()
            for name in NAMES:
                expect(page.get_by_role("row").filter(has_text=name)).to_contain_text("ALIVE")
            page.screenshot(path=tmp_path / "ray-actors.png")
            page.goto(f"{dashboard_url()}/#/jobs/{run.job_id}")
            page.get_by_role("heading", name="Task Table").click()
            page.get_by_role("combobox", name="State", exact=True).first.click()
            page.get_by_role("option", name="RUNNING").click()
            expect(page.get_by_role("cell", name="train", exact=True).first).to_be_visible()
            page.screenshot(path=tmp_path / "ray-job.png", full_page=True)
            page.goto(f"{dashboard_url()}/#/actors/{live_actors()[1].actor_id}")
            page.get_by_role("tab", name="stdout").click()
            expect(page.get_by_role("main")).to_contain_text(re.compile(r"compiled .* in \d+"))
            page.screenshot(path=tmp_path / "ray-actor.png", full_page=True)

    @needs_chromium
    def test_the_mlflow_ui_in_a_browser(self, run, user, tmp_path):
        client = user.mlflow(run.tracking_uri)

        def delivered():
            experiment = client.get_experiment_by_name("tpu_ray")
            runs = experiment and client.search_runs([experiment.experiment_id])
            return runs and len(client.get_metric_history(runs[0].info.run_id, "train/loss")) == 30 and runs[0].info

        info, view = wait_until(delivered), "?workflowType=machine_learning"
        with page_at(f"{run.tracking_uri}/#/experiments/{info.experiment_id}/runs/{info.run_id}{view}") as page:
            for text in ("rehearsal", "Running", "train/loss", "v4-16", "pipelines.run"):
                expect(page.get_by_text(text).first).to_be_attached()
            expect(page.get_by_test_id("experiment-observatory-link-runs")).to_have_text("Runs")
            # A panel that only some releases have.
            for close in page.locator('[data-component-id="mlflow.assistant.chat_panel.close"]').all():
                close.click()
            page.screenshot(path=tmp_path / "mlflow-run.png")
            page.get_by_role("tab", name="Model metrics").click()
            page.get_by_placeholder("Search metric charts").fill("train/")
            expect(page.locator(".js-plotly-plot .scatterlayer .js-line").first).to_be_attached()
            page.screenshot(path=tmp_path / "mlflow-metrics.png")


SCRIPT = """
import os, sys, time
import jax, numpy as np, tpu_ray

rank = tpu_ray.current_host().rank
tpu_ray.report(0)
assert not jax._src.xla_bridge.backends_are_initialized()
if not os.path.exists(sys.argv[1]):
    if rank == 1:
        open(sys.argv[1], "w").close()
        os.abort()
    time.sleep(999)
held = jax.device_put(np.ones(2**20, np.uint8), jax.local_devices()[rank])
for step in range(1, 8):
    time.sleep(0.2)
    tpu_ray.report(step, loss=1 / step)
while os.path.exists(sys.argv[1]):
    time.sleep(0.05)
"""


def test_a_script_that_reports_has_metrics(pod, user):
    marker = user.folder / "crashed"
    run = user.exec("v4-16", pod.address, "--max-restarts", 1, "-c", SCRIPT, marker)
    run.wait_for_step(7)
    job_id = live_actors()[0].job_id
    found = scrape_when(job_id, "step_time_seconds", step=7, restarts=1)
    assert found["step_time_seconds"][0].value > 0.05
    holding = {("0", "cpu:0"), ("1", "cpu:1")}
    expected = {device: 2**20 * (device in holding) for device in DEVICES}
    wait_until(lambda: by_device(scrape_when(job_id, USED)[USED]) == expected, 30)
    marker.unlink()
    run.finish()


def test_a_gang_through_a_replaced_actor(pod):
    job_id = ray.get_runtime_context().get_job_id()

    def hold():
        import jax

        return jax.device_put(np.ones(2**20, np.uint8), jax.local_devices()[3])

    def count_on_host_1():
        print("hello from", tpu_ray.current_host().rank)
        if tpu_ray.current_host().rank == 1:
            tpu_ray.report(41)

    with tpu_ray.reserve("v4-16") as gang:
        assert set(scrape_when(job_id, restarts=0)) == {"restarts", "slices"}
        _held = gang.spawn(hold)
        gang.memory()
        gang.run(count_on_host_1)
        found = scrape_when(job_id, USED, step=41)
        assert by_device(found[USED]) == {device: 2**20 * (device[1] == "cpu:3") for device in DEVICES}
        wait_until(lambda: {"hold", "count_on_host_1"} <= task_names(job_id))
        before = live_actors()
        assert [re.findall("hello.*", log_of(actor)) for actor in before] == [["hello from 0"], ["hello from 1"]]

        os.kill(before[1].pid, signal.SIGKILL)
        gang.restart()
        after = live_actors()
        assert [actor.name for actor in after] == NAMES
        assert [old.actor_id == new.actor_id for old, new in zip(before, after, strict=True)] == [True, False]
        scrape_when(job_id, restarts=1)
        wait_until(lambda: USED not in scrape(job_id))
    wait_until(lambda: not scrape(job_id))


def test_where_drivers_stop_exporting_an_actor_does_it_and_ends_with_the_gang(pod, monkeypatch):
    def exporters():
        return state.list_actors(filters=[("state", "=", "ALIVE"), ("class_name", "=", "Gauges")])

    monkeypatch.setattr(metrics, "DRIVERS_KEEP_EXPORTING", False)
    with tpu_ray.reserve("v4-16", framework=None) as gang:
        gang.run(tpu_ray.report, 5)
        [step] = scrape_when(ray.get_runtime_context().get_job_id(), step=5)["step"]
        assert step.labels["WorkerId"] != ray.get_runtime_context().get_worker_id()
        assert len(exporters()) == 1
    wait_until(lambda: not exporters())
