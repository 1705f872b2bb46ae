"""The manifest against GKE's node labels, and as Ray and its autoscaler read it."""

import os
import re
import subprocess
import sys
from importlib.metadata import version
from math import prod
from pathlib import Path

import pytest
import yaml
from ray._private.accelerators import TPUAcceleratorManager
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.kuberay.utils import parse_quantity
from typer.testing import CliRunner

from pipelines.config import Config
from tpu_ray.cli.main import app
from tpu_ray.core.files import default_cache_dir
from tpu_ray.emulator.hardware import host_variables
from tpu_ray.slices.inventory import POD_TYPE_LABEL, head_resource
from tpu_ray.slices.shape import resolve_slice
from tpu_ray.tracking.ray_job import records_folder

IMAGE = "example.com/team/tpu-ray:1"
ON_GKE = [
    ("v3-8", "tpu-v3-device", "2x2", 1, 4),
    ("v3-32", "tpu-v3-slice", "4x4", 4, 4),
    ("v4-8", "tpu-v4-podslice", "2x2x1", 1, 4),
    ("v4-32", "tpu-v4-podslice", "2x2x4", 4, 4),
    ("v5e-1", "tpu-v5-lite-podslice", "1x1", 1, 1),
    ("v5e-8", "tpu-v5-lite-podslice", "2x4", 1, 8),
    ("v5litepod-16", "tpu-v5-lite-podslice", "4x4", 4, 4),
    ("v5p-8", "tpu-v5p-slice", "2x2x1", 1, 4),
    ("v5p-128", "tpu-v5p-slice", "4x4x4", 16, 4),
    ("v6e-4", "tpu-v6e-slice", "2x2", 1, 4),
    ("v6e-256", "tpu-v6e-slice", "16x16", 64, 4),
    ("tpu7x-8", "tpu7x", "2x2x1", 1, 4),
    ("tpu7x-16", "tpu7x", "2x2x2", 2, 4),
]


def run(*arguments):
    return CliRunner().invoke(app, ["manifest", *arguments])


def manifest(*arguments):
    done = run(*arguments, "--image", IMAGE)
    assert done.exit_code == 0, done.output
    return yaml.safe_load(done.stdout)


@pytest.mark.parametrize(("name", "accelerator", "topology", "hosts", "chips"), ON_GKE)
def test_the_worker_group_selects_one_whole_slice(name, accelerator, topology, hosts, chips):
    cluster = manifest(name)
    [group] = cluster["spec"]["workerGroupSpecs"]
    pod = group["template"]["spec"]
    assert pod["nodeSelector"] == {
        "cloud.google.com/gke-tpu-accelerator": accelerator,
        "cloud.google.com/gke-tpu-topology": topology,
    }
    [container] = pod["containers"]
    assert [container["resources"][kind]["google.com/tpu"] for kind in ("requests", "limits")] == [str(chips)] * 2
    assert (group["replicas"], group["numOfHosts"], container["image"]) == (1, hosts, IMAGE)
    # The TPU webhook refuses a group for which this does not hold, and makes a host name of the group's.
    assert hosts * chips == prod(map(int, topology.split("x")))
    assert re.fullmatch(r"[a-z][a-z0-9-]*[a-z0-9]", group["groupName"])
    assert manifest(name, "--worker-group") == [group]


@pytest.mark.parametrize("name", [row[0] for row in ON_GKE if not row[0].startswith("v3")])
def test_rays_autoscaler_reads_the_group_as_the_slice_that_we_ask_for(name, monkeypatch):
    cluster, shape = manifest(name, "--max-slices", "3"), resolve_slice(name)
    cluster["metadata"]["namespace"] = "default"
    node_type = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"][f"tpu-{shape.name}"]
    assert (node_type["min_workers"], node_type["max_workers"]) == (0, 3 * shape.hosts)
    assert node_type["resources"][head_resource(shape)] == 1
    assert node_type["resources"]["TPU"] == shape.chips_per_host

    # The group's labels override those that Ray gives the node, so they must be the same.
    for variable, value in host_variables(shape, "slice", 0).items():
        monkeypatch.setenv(variable, value)
    own = TPUAcceleratorManager.get_current_node_accelerator_labels()
    assert node_type["labels"] == {POD_TYPE_LABEL: own[POD_TYPE_LABEL]}


def variables_of(template):
    return {entry["name"]: entry["value"] for entry in template["spec"]["containers"][0]["env"]}


def test_ray_reads_a_drain_time_that_ends_just_before_kubernetes_kills_the_pod():
    [group] = manifest("v4-32", "--worker-group")
    code = "import ray; print(ray._private.ray_constants.RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S)"
    drain_s = float(
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | variables_of(group["template"]))
    )
    assert 300 < drain_s < group["template"]["spec"]["terminationGracePeriodSeconds"]


def test_the_head_has_room_for_the_largest_model_that_passes_through_it():
    head = manifest("v4-32")["spec"]["headGroupSpec"]["template"]["spec"]["containers"][0]["resources"]
    model_bytes = Config().register.max_gib * 2**30
    # A download, the export in the run folder, and the default MLflow store's copy.
    assert parse_quantity(head["requests"]["ephemeral-storage"]) > 3 * model_bytes
    # Ray's object store may take 30% of the container's memory.
    assert 0.7 * int(parse_quantity(head["limits"]["memory"])) > model_bytes


def test_runs_of_submitted_jobs_and_the_caches_go_to_the_volume(monkeypatch, tmp_path):
    head = manifest("v4-32", "--volume", "my-runs")["spec"]["headGroupSpec"]["template"]
    [container], [volume] = head["spec"]["containers"], head["spec"]["volumes"]
    [mount] = container["volumeMounts"]
    assert volume == {"name": mount["name"], "persistentVolumeClaim": {"claimName": "my-runs"}}
    for name, value in variables_of(head).items():
        monkeypatch.setenv(name, value)
    (job := tmp_path / "runtime_resources/working_dir_files/job").mkdir(parents=True)
    monkeypatch.chdir(job)
    for folder in (container["workingDir"], records_folder(), default_cache_dir()):
        assert Path(folder).is_relative_to(mount["mountPath"])


def test_the_cluster_needs_a_token_and_keeps_its_dashboard_on_loopback():
    cluster = manifest("v4-32", "--name", "mine")
    assert (cluster["apiVersion"], cluster["kind"], cluster["metadata"]) == (
        "ray.io/v1",
        "RayCluster",
        {"name": "mine"},
    )
    assert (cluster["spec"]["authOptions"], cluster["spec"]["rayVersion"]) == ({"mode": "token"}, version("ray"))
    head = cluster["spec"]["headGroupSpec"]
    assert head["rayStartParams"]["dashboard-host"] == "127.0.0.1"
    assert head["template"]["spec"]["containers"][0]["image"] == IMAGE


def test_a_group_takes_a_name_and_an_unusual_topology():
    [group] = manifest("v5p-1024", "--worker-group", "--name", "long", "--topology", "4x4x32")
    assert group["template"]["spec"]["nodeSelector"]["cloud.google.com/gke-tpu-topology"] == "4x4x32"
    assert (group["groupName"], group["numOfHosts"]) == ("long", 128)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["v2-8"], "GKE has no v2"),
        (["v4-33"], "nearest valid names"),
        (["v4-32", "--topology", "4x4"], "no topology of a v4-32"),
        (["v4-32", "--topology", "2x2x2"], "no topology of a v4-32"),
        (["v4-32", "--topology", "1x1x16"], "divide by a host's 2x2x1"),
        (["v4-32", "--name", "My_Cluster"], "can't be the name"),
        (["v4-32", "--image", "a\nkind: Pod"], "not the name of a container image"),
        (["v4-32", "--volume", "My Runs"], "not the name of a PersistentVolumeClaim"),
        (["v4-32", "--volume", "runs", "--worker-group"], "--volume is for the head"),
        (["v4-32", "--max-slices", "0"], "--max-slices"),
        (["v3-32", "--max-slices", "2"], "does not know GKE's v3"),
    ],
)
def test_bad_input_prints_no_manifest(arguments, complaint):
    done = run("--image", IMAGE, *arguments)
    assert (done.exit_code, done.stdout) == (2, "")
    assert complaint in done.stderr
