"""The tracker against real stores: embedded SQLite, and `mlflow server` behind a proxy that makes outages."""

import base64
import math
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from uuid import uuid4

import psutil
import pytest

from tests.records import recorded_run_id
from tests.standins.mlflow_server import OutageProxy
from tests.waiting import wait_until
from tpu_ray.core.errors import InputError
from tpu_ray.tracking.mlflow.sync import deliver
from tpu_ray.tracking.mlflow.tracker import Tracker
from tpu_ray.tracking.run_folder import RunFolder

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("clean_surroundings")]

DOOMED_DRIVER = """
import os, signal, sys
from tpu_ray.tracking.run_folder import RunFolder
from tpu_ray.tracking.mlflow.tracker import Tracker

folder = RunFolder(sys.argv[1])
Tracker(folder, tracking_uri=sys.argv[2], experiment=sys.argv[3], run_name="doomed", run_key=sys.argv[3]).start()
folder.log("first launch")
for step in range(1, 9):
    folder.emit("step", step=step, metrics={"train/loss": 1 / step})
assert "mlflow" not in sys.modules
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def proxy(server):
    with OutageProxy(server) as proxy:
        yield proxy


@pytest.fixture
def client(server):
    return connect(server)


@pytest.fixture
def experiment():
    return uuid4().hex


@pytest.fixture
def launch(tmp_path, experiment):
    trackers = []

    def start(name, uri, **options):
        folder = RunFolder(tmp_path / name)
        trackers.append(Tracker(folder, tracking_uri=uri, experiment=experiment, run_name=name, **options))
        trackers[-1].start()
        return folder, trackers[-1]

    yield start
    for tracker in trackers:
        tracker.close()


def connect(uri):
    from mlflow import MlflowClient

    return MlflowClient(uri)


def train(folder, first, last):
    for step in range(first, last + 1):
        folder.emit("step", step=step, metrics={"train/loss": 1 / step})


def end(folder, status="finished"):
    folder.write_summary({"status": status})
    folder.emit("run_ended", status=status, artifacts=["run.log", "summary.json"])


def steps(client, run_id):
    return sorted(point.step for point in client.get_metric_history(run_id, "train/loss"))


def up_to(last):
    return list(range(1, last + 1))


def status(client, run_id):
    return client.get_run(run_id).info.status


def only_run(client, experiment):
    [run] = client.search_runs([client.get_experiment_by_name(experiment).experiment_id])
    return run


def artifacts(client, run_id):
    target = Path(uuid4().hex).resolve()
    target.mkdir()
    client.download_artifacts(run_id, "", str(target))
    return {str(path.relative_to(target)): path.read_text() for path in target.rglob("*") if path.is_file()}


def uploaders(folder):
    def serves(process):
        orders = (process.info["environ"] or {}).get("TPU_RAY_UPLOADER_ARGUMENTS", "")
        return f'"{folder}"' in orders

    return [process for process in psutil.process_iter(["environ"]) if serves(process)]


def run_doomed_driver(folder, uri, experiment):
    command = [sys.executable, "-c", DOOMED_DRIVER, str(folder), uri, experiment]
    driver = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, timeout=60)
    assert (driver.returncode, driver.stdout, driver.stderr) == (-signal.SIGKILL, b"", b"")
    assert uploaders(folder)
    if (share := Path(f"/proc/{uploaders(folder)[0].pid}/autogroup")).exists():
        wait_until(lambda: not uploaders(folder) or share.read_text().endswith("nice 0\n"))


def test_two_runs_create_one_sqlite_store_and_awkward_items_block_nothing(launch, tmp_path, monkeypatch, capfd):
    home = tmp_path / "a b%20?#é"
    home.mkdir()
    monkeypatch.chdir(home)
    (folder, tracker), (other_folder, other) = launch("one", None), launch("two", None)
    folder.emit(
        "run_started",
        params={"train": {"steps": 1500}, "long": "x" * 7000, "k" * 300: 1, "many": dict.fromkeys(range(150), 0)},
        tags={"slice": "v4-32", "../bad": 1},
    )
    folder.emit("stage_finished", metrics={"/bad": 1, "top@1": 0.5, "word": "high", "nan": math.nan})
    train(folder, 1, 900)
    train(folder, 851, 1500)
    folder.emit("saved", artifacts=["missing.txt", "../two/events.jsonl"])
    folder.log("hello")
    end(folder)
    end(other_folder, "failed")
    assert tracker.close()
    assert other.close()
    assert capfd.readouterr() == ("", "")

    client = connect(shlex.split(tracker.where().splitlines()[0])[-1])
    run = client.get_run(tracker.run_id)
    assert (run.info.status, status(client, other.run_id)) == ("FINISHED", "FAILED")
    assert steps(client, tracker.run_id) == up_to(1500)
    assert (run.data.params["train.steps"], len(run.data.params), run.data.tags["slice"]) == ("1500", 152, "v4-32")
    assert set(run.data.metrics) == {"train/loss", "top_1", "nan"}
    assert math.isnan(run.data.metrics["nan"])
    assert "hello" in (home / "mlartifacts" / tracker.run_id / "artifacts/run.log").read_text()
    assert {item.path for item in client.list_artifacts(tracker.run_id)} == {"run.log", "summary.json", "launches"}
    log = (folder.path / "run.log").read_text()
    assert all(name in log for name in ("'/bad'", "'../bad'", "'word'", "missing.txt"))
    assert recorded_run_id(folder.path) == tracker.run_id


def test_outages_lose_and_double_nothing_and_the_password_stays_secret(launch, proxy, client, experiment):
    proxy.mode = "down"
    uri = proxy.url.replace("//", "//me:hunter%402@")
    folder, tracker = launch("run", uri)
    folder.emit("run_started", params={"uri": uri})
    folder.log(f"connecting to {uri} with hunter@2")
    train(folder, 1, 10)
    wait_until(lambda: "Can't deliver yet" in (folder.path / "run.log").read_text())
    assert tracker.run_id is None
    assert "hunter" not in " ".join(uploaders(folder.path)[0].cmdline())

    proxy.mode = "up"
    run_id = tracker.wait_for_run_id(60)
    wait_until(lambda: steps(client, run_id) == up_to(10))
    assert status(client, run_id) == "RUNNING"

    proxy.mode, proxy.faults = "lossy", 0
    train(folder, 11, 20)
    folder.emit("step", step=21, metrics={"train/loss": math.nan})
    wait_until(lambda: proxy.faults >= 2)
    assert (folder.path / "run.log").read_text().count("Delivering again") <= 1, "It must not say so between failures."
    proxy.mode = "up"
    end(folder)
    assert tracker.close()

    assert only_run(client, experiment).info.status == "FINISHED"
    assert steps(client, run_id) == up_to(21)
    page = f"{proxy.url}/#/experiments/{client.get_run(run_id).info.experiment_id}/runs/{run_id}"
    assert tracker.where() == f"{page}?workflowType=machine_learning"
    assert base64.b64encode(b"me:hunter@2") in proxy.received
    on_disk = [path.read_text() for path in folder.path.rglob("*") if path.is_file()]
    uploaded = artifacts(client, run_id)
    assert "connecting to" in uploaded["run.log"]
    assert "hunter" not in repr([on_disk, uploaded, client.get_run(run_id).to_dictionary()])


def test_a_silent_server_is_given_up_on_and_the_warnings_command_delivers(launch, proxy, client, caplog):
    proxy.mode = "silent"
    folder, tracker = launch("my run", proxy.url.replace("//", "//me:hunter2@"), flush_timeout_s=1)
    train(folder, 1, 5)
    end(folder, "interrupted")
    assert not tracker.close()
    assert not uploaders(folder.path)
    *command, path, option, uri = shlex.split(caplog.messages[-1].splitlines()[-1])
    assert (command, option) == (["tpu-ray", "sync"], "--tracking-uri")
    assert "hunter2" not in caplog.text

    proxy.mode = "up"
    with pytest.raises(InputError, match="password"):
        deliver(Path(path), None)
    assert deliver(Path(path), uri.replace("***", "hunter2"))
    run_id = recorded_run_id(folder.path)
    assert (steps(client, run_id), status(client, run_id)) == (up_to(5), "KILLED")
    proxy.mode = "down"
    assert deliver(Path(path), None)  # nothing is owed


def test_failing_uploads_leave_the_status_true_and_are_still_owed(launch, proxy, client):
    proxy.mode = "no-artifacts"
    folder, tracker = launch("run", proxy.url, flush_timeout_s=3)
    run_id = tracker.wait_for_run_id(60)
    folder.log("hello")
    end(folder)
    wait_until(lambda: status(client, run_id) == "FINISHED")
    assert not tracker.close()
    proxy.mode = "up"
    assert deliver(folder.path, None)
    assert "hello" in artifacts(client, run_id)["run.log"]


def test_a_killed_drivers_run_is_killed_and_the_key_alone_resumes_it(launch, server, client, experiment, tmp_path):
    run_doomed_driver(tmp_path / "old", server, experiment)
    wait_until(lambda: not uploaders(tmp_path / "old"))
    run_id = recorded_run_id(tmp_path / "old")
    assert (steps(client, run_id), status(client, run_id)) == (up_to(8), "KILLED")
    shutil.rmtree(tmp_path / "old")

    folder, tracker = launch("new", server, run_key=experiment)
    assert tracker.wait_for_run_id(60) == run_id
    assert status(client, run_id) == "RUNNING"
    train(folder, 1, 12)
    folder.log("second launch")
    end(folder)
    assert tracker.close()
    assert (steps(client, run_id), status(client, run_id)) == (up_to(12), "FINISHED")
    uploaded = artifacts(client, run_id)
    assert "second launch" in uploaded["run.log"]
    assert any("first launch" in text for text in uploaded.values())


@pytest.mark.parametrize("by", ["earlier", "run_key"])
def test_a_resume_while_the_old_uploader_is_still_at_work(launch, proxy, client, experiment, tmp_path, by):
    proxy.mode = "down"
    run_doomed_driver(tmp_path / "old", proxy.url, experiment)
    wait_until(lambda: proxy.faults)
    folder, tracker = launch("new", proxy.url, **{by: {"earlier": tmp_path / "old", "run_key": experiment}[by]})
    train(folder, 5, 12)
    wait_until(lambda: (log := folder.path / "run.log").exists() and "Waiting for another" in log.read_text())
    proxy.mode = "up"
    run_id = tracker.wait_for_run_id(60)
    wait_until(lambda: not uploaders(tmp_path / "old"))
    assert only_run(client, experiment).info.status == "RUNNING"
    end(folder)
    assert tracker.close()
    assert (steps(client, run_id), status(client, run_id)) == (up_to(12), "FINISHED")


def test_a_resume_delivers_launches_that_never_reached_the_server(launch, proxy, client, experiment, tmp_path):
    proxy.mode = "down"
    for name, earlier, first in (("a", None, 1), ("b", tmp_path / "a", 4)):
        folder, tracker = launch(name, proxy.url, earlier=earlier, flush_timeout_s=0.5)
        folder.emit("run_started", params={"steps": 8})
        train(folder, first, first + 4)
        folder.log(f"launch in {name}")
        assert not tracker.close()

    proxy.mode = "up"
    folder, tracker = launch("b", proxy.url, earlier=tmp_path / "b")
    folder.emit("run_started", params={"steps": 12, "fresh": 1})
    train(folder, 8, 12)
    folder.log("last launch")
    end(folder)
    assert tracker.close()
    run = only_run(client, experiment)
    assert (steps(client, run.info.run_id), run.info.status) == (up_to(12), "FINISHED")
    assert (run.data.params, run.data.tags["changed.steps"]) == ({"steps": "8", "fresh": "1"}, "12")
    logs = [text for name, text in sorted(artifacts(client, run.info.run_id).items()) if name.endswith("/run.log")]
    assert [[line for line in log.splitlines() if "mlflow:" not in line] for log in logs] == [
        ["launch in a"],
        ["launch in b"],
        ["last launch"],
    ]
    proxy.mode = "down"
    assert deliver(tmp_path / "a", None)  # nothing is owed


def test_a_late_sync_of_an_older_launch_only_fills_the_gap(launch, proxy, server, client, experiment):
    proxy.mode = "down"
    old, tracker = launch("old", proxy.url, run_key=experiment, flush_timeout_s=0.5)
    old.emit("run_started", tags={"slice": "v4-32"})
    train(old, 1, 6)
    end(old, "interrupted")
    assert not tracker.close()
    new, tracker = launch("new", server, run_key=experiment)
    new.emit("run_started", tags={"slice": "v4-8"})
    train(new, 5, 9)
    end(new)
    assert tracker.close()

    assert deliver(old.path, server)
    run = only_run(client, experiment)
    assert (steps(client, tracker.run_id), run.info.status, run.data.tags["slice"]) == (up_to(9), "FINISHED", "v4-8")
    assert "finished" in artifacts(client, tracker.run_id)["summary.json"]


def test_a_lost_run_a_deleted_experiment_and_a_killed_uploader_are_all_replaced(launch, server, client, experiment):
    old, tracker = launch("old", "./another-store")
    lost = tracker.wait_for_run_id(60)
    assert tracker.close()
    folder, tracker = launch("run", server, earlier=old.path)
    train(folder, 1, 3)
    first = tracker.wait_for_run_id(60)
    wait_until(lambda: steps(client, first) == up_to(3))
    assert client.get_run(first).data.tags["tpu_ray.continues"] == lost

    client.delete_experiment(client.get_run(first).info.experiment_id)
    train(folder, 4, 5)
    wait_until(lambda: tracker.run_id != first)
    [uploader] = uploaders(folder.path)
    uploader.kill()
    train(folder, 6, 7)
    end(folder)
    assert tracker.close()
    run = only_run(client, f"{experiment}-2")
    assert (steps(client, run.info.run_id), run.info.status) == (up_to(7), "FINISHED")
    assert run.data.tags["tpu_ray.continues"] == first


def test_a_reused_folder_gives_separate_runs_also_in_a_file_store(launch, tmp_path, monkeypatch):
    runs = []
    for last, outcome in ((5, "failed"), (2, "finished")):  # the first is still being delivered as the second starts
        folder, tracker = launch("run", "./store")
        train(folder, 1, last)
        folder.log(f"it {outcome}")
        end(folder, outcome)
        runs.append(tracker)
    assert [tracker.close() for tracker in runs] == [True, True]

    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    client = connect((tmp_path / "store").as_uri())
    assert [steps(client, tracker.run_id) for tracker in runs] == [up_to(5), up_to(2)]
    first, second = (artifacts(client, tracker.run_id) for tracker in runs)
    for uploaded, own, foreign in ((first, "failed", "finished"), (second, "finished", "failed")):
        assert own in uploaded["summary.json"]
        assert f"it {own}" in uploaded["run.log"]
        assert f"it {foreign}" not in uploaded["run.log"]


def test_names_that_mlflow_cannot_tell_apart_each_keep_a_metric_of_their_own(launch, server, client):
    folder, tracker = launch("first", server)
    folder.emit("step", step=1, metrics={"top@1": 1, "top#1": 2, "a@b": 3, "a_b": 4}, params={"k@": "x", "k#": "y"})
    assert tracker.close()
    later, tracker = launch("second", server, earlier=folder.path)
    later.emit("step", step=2, metrics={"top#1": 20, "top!1": 50, "top@1": 10})
    assert tracker.close()
    stored = client.get_run(tracker.run_id).data
    assert stored.metrics == {"top_1": 10, "top_1_2": 20, "top_1_3": 50, "a_b": 4, "a_b_2": 3}
    assert sorted(stored.params.values()) == ["x", "y"]
    assert "'top#1' is 'top_1_2' in MLflow" in (folder.path / "run.log").read_text()
