"""Which Rays and which addresses a driver takes."""

import socket
import tomllib
from pathlib import Path

import pytest
import ray

import tpu_ray
from tpu_ray.cluster import ray_internals
from tpu_ray.cluster.connection import cluster_behind
from tpu_ray.cluster.releases import require_supported_ray
from tpu_ray.slices.shape import resolve_slice
from tpu_ray.tracking.mlflow.uri import resolve_tracking_uri
from tpu_ray.tracking.ray_job import ray_job_warnings


def test_the_declared_range_is_the_one_that_is_enforced():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    declared = f"ray[default]>={ray_internals.OLDEST_RELEASE},<{ray_internals.FIRST_UNSUPPORTED_RELEASE}"
    assert declared in project["dependencies"]


@pytest.mark.parametrize(
    ("version", "name", "needs"),
    [("2.48.0", "v4-8", ">=2.49,<3"), ("3.0.0.dev0", "v4-8", ">=2.49,<3"), ("2.53.0", "tpu7x-8", ">=2.54,<3")],
)
def test_a_ray_outside_the_range_is_refused(monkeypatch, version, name, needs):
    monkeypatch.setattr(ray, "__version__", version)
    with pytest.raises(tpu_ray.GangError) as raised, tpu_ray.emulate(name):
        pass
    found = raised.value.diagnosis
    assert found.cause == "version_mismatch"
    assert f"this is Ray {version}" in found.summary
    assert needs in found.summary


@pytest.mark.parametrize("version", ["2.49.0", "2.49.0rc1", "2.55.1+vendor", "2.100.0"])
def test_a_ray_inside_it_is_taken(monkeypatch, version):
    monkeypatch.setattr(ray, "__version__", version)
    assert require_supported_ray(resolve_slice("v4-8")) is None


def test_a_tunnel_to_a_dashboard_elsewhere_is_not_taken_for_a_cluster_here():
    with socket.create_server(("127.0.0.1", 0)) as tunnel, pytest.raises(ValueError, match="ray job submit") as raised:
        cluster_behind(f"http://me:hunter2@127.0.0.1:{tunnel.getsockname()[1]}/")
    assert "hunter2" not in str(raised.value)


def test_a_worker_finds_the_cluster_whose_head_has_the_dashboard(monkeypatch):
    monkeypatch.setattr(ray_internals, "local_cluster_addresses", lambda: ["192.0.2.1:6379", "192.0.2.2:6380"])
    assert cluster_behind("http://192.0.2.2:8265") == "192.0.2.2:6380"
    with pytest.raises(ValueError, match="no node of its cluster"):
        cluster_behind("http://192.0.2.3:8265")


@pytest.mark.usefixtures("pipeline_spellings")
def test_a_submitted_job_keeps_its_records_out_of_its_working_dir_or_warns(monkeypatch, tmp_path):
    unpacked = tmp_path / "session/runtime_resources/working_dir_files/_ray_pkg_1"
    unpacked.mkdir(parents=True)
    monkeypatch.chdir(unpacked)
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("MLFLOW_TRACKING_URI", "RAY_JOB_STOP_WAIT_TIME_S"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    assert resolve_tracking_uri(None) == f"sqlite:///{tmp_path}/tpu-ray/mlflow.db"
    assert ray_job_warnings(tmp_path, tmp_path / "mlflow.db", saves=False) == []
    folder, store, stop = ray_job_warnings(Path("run"), unpacked / "mlflow.db", saves=True)
    assert "hydra.run.dir" in folder
    assert "mlflow.tracking_uri" in store
    assert "RAY_JOB_STOP_WAIT_TIME_S" in stop
