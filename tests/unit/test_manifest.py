"""The manifest against KubeRay's ray.io/v1 types, Kubernetes' pod spec and GKE's node labels."""

import re
from importlib.metadata import version
from math import prod

import pytest
import yaml
from ray.autoscaler._private.kuberay.autoscaling_config import _get_ray_resources_from_group_spec
from typer.testing import CliRunner

from tpu_ray.cli.main import app
from tpu_ray.slices.inventory import head_resource
from tpu_ray.slices.shape import resolve_slice

IMAGE = "example.com/team/tpu-ray:1"
STRINGS = "a map of strings to strings"
# Some of the fields that each type has, and their types.
TEMPLATE = {
    "spec": {
        "nodeSelector": STRINGS,
        "tolerations": [{"key": str, "operator": str, "value": str, "effect": str}],
        "containers": [{"name": str, "image": str, "resources": {"requests": STRINGS, "limits": STRINGS}}],
    }
}
GROUP = {
    "groupName": str,
    **dict.fromkeys(["replicas", "minReplicas", "maxReplicas", "numOfHosts", "idleTimeoutSeconds"], int),
    "rayStartParams": STRINGS,
    "template": TEMPLATE,
}
CLUSTER = {
    "apiVersion": str,
    "kind": str,
    "metadata": {"name": str, "namespace": str},
    "spec": {
        "rayVersion": str,
        "authOptions": {"mode": str},
        "enableInTreeAutoscaling": bool,
        "headGroupSpec": {"rayStartParams": STRINGS, "serviceType": str, "template": TEMPLATE},
        "workerGroupSpecs": [GROUP],
    },
}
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


def assert_fits(value, schema):
    if schema is STRINGS:
        assert all(isinstance(text, str) for pair in value.items() for text in pair), value
    elif isinstance(schema, dict):
        for field, item in value.items():
            assert_fits(item, schema[field])
    elif isinstance(schema, list):
        for item in value:
            assert_fits(item, schema[0])
    else:
        assert type(value) is schema, value


@pytest.mark.parametrize(("name", "accelerator", "topology", "hosts", "chips"), ON_GKE)
def test_the_worker_group_selects_one_whole_slice(name, accelerator, topology, hosts, chips):
    cluster = manifest(name)
    assert_fits(cluster, CLUSTER)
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
def test_rays_autoscaler_reads_the_group_as_the_slice_that_we_ask_for(name):
    [group] = manifest(name, "--worker-group")
    resources = _get_ray_resources_from_group_spec(group, is_head=False)
    assert resources[head_resource(resolve_slice(name))] == 1
    assert resources["TPU"] == resolve_slice(name).chips_per_host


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
    ],
)
def test_bad_input_prints_no_manifest(arguments, complaint):
    done = run("--image", IMAGE, *arguments)
    assert (done.exit_code, done.stdout) == (2, "")
    assert complaint in done.stderr
