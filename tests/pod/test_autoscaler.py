"""Ray's own autoscalers, asked for slices by a cluster that has none."""

import pytest
import ray
from ray.experimental.internal_kv import _internal_kv_get

import tpu_ray
from tests.failures import failure_of
from tests.pod.pods import live_placement_groups
from tests.standins.autoscalers import fake_multinode, kuberay, without_autoscaling
from tests.waiting import wait_until
from tpu_ray.cluster.reservation import looking_for
from tpu_ray.cluster.survey import survey
from tpu_ray.deploy.manifest import ray_cluster, worker_group
from tpu_ray.slices.shape import resolve_slice

JOB = ("train.steps=6", "pipeline=train")
# Without the autoscaler's answer, each wait would end at once.
IMPATIENT = {"slice_join_s": 0, "slice_busy_s": 1, "autoscaler_s": 100}


def group(name, max_slices=4, **changes):
    return worker_group(resolve_slice(name), "image", max_slices=max_slices) | changes


def cluster_with(name, max_slices, *others):
    """The other groups come first, where the autoscaler would take them in a tie."""
    cluster = ray_cluster(resolve_slice(name), "image", max_slices=max_slices)
    cluster["spec"]["workerGroupSpecs"][:0] = others
    return cluster


def assert_trained(run, hosts):
    assert [step for step, _ in run.losses] == [1, 2, 3, 4, 5, 6]
    assert run.losses[-1][1] < run.losses[0][1]
    assert {event["rank"] for event in run.events("runtime_started")} == set(range(hosts))
    assert "the autoscaler has been asked for one" in run.stdout


@pytest.mark.parametrize("version", [1, 2])
def test_the_main_job_gets_a_slice_from_rays_fake_provider(user, version):
    with fake_multinode("v4-8", version) as address:
        assert not survey()
        assert_trained(user.small_job("slice=v4-8", f"cluster={address}", *JOB).finish(), hosts=1)
        assert len([node for node in ray.nodes() if node["Resources"].get("TPU")]) == 1


def test_the_manifest_scales_from_no_slice_to_the_one_that_the_main_job_needs(user):
    shape = resolve_slice("v4-16")
    with kuberay(cluster_with("v4-16", 2, group("v5p-16")), 2, in_stock={"tpu-v4-16": shape}) as gke:
        assert_trained(user.small_job("slice=v4-16", f"cluster={gke.address}", *JOB).finish(), hosts=2)
        assert gke.slices == {"tpu-v4-16": 1}
        assert not live_placement_groups()

        with tpu_ray.reserve("v4-16", framework=None):
            busy = user.tpu_ray("doctor", "--slice", "v4-16", "--cluster", gke.address, "--json").finish(1)
        assert (busy.json["findings"][0]["cause"], gke.slices) == ("slice_busy", {"tpu-v4-16": 1})

        # A run that is short of a slice asks for one while it holds the other, and can then take it.
        with tpu_ray.reserve("v4-16", framework=None):
            with looking_for(shape, 3) as look:
                [found] = wait_until(lambda: look([]), 100)
                wait_until(lambda: look([]) and len(live_placement_groups()) == 2)
            with tpu_ray.reserve("v4-16", framework=None, timeouts=IMPATIENT):
                assert [live.state for live in survey() if live.name == found.name] == ["busy"]
                refused = failure_of(tpu_ray.reserve, "v4-16", timeouts=IMPATIENT)
        assert refused.cause == "slice_busy"
        assert refused.summary.endswith("the autoscaler has no group that may add one")
        assert gke.slices == {"tpu-v4-16": 2}


def ask_in_vain(name, **options):
    """The cloud has none, so the wait ends as soon as the autoscaler is seen to be launching."""
    return failure_of(tpu_ray.reserve, name, timeouts=IMPATIENT | {"new_slice_s": 0}, **options)


def asked_for(gke, name, count):
    with looking_for(resolve_slice(name), count) as look:
        wait_until(lambda: look([]) or f"tpu-{name}" in gke.slices)
    return gke.slices[f"tpu-{name}"]


def test_kuberays_autoscaler_adds_whole_slices_of_any_shape_and_no_more():
    two_vms = group("v5e-8", numOfHosts=2)
    two_vms["template"]["spec"]["containers"][0]["resources"] = {"limits": {"cpu": "2", "google.com/tpu": "4"}}
    with kuberay(cluster_with("v4-128", 2, two_vms, group("v6e-8"), group("v6e-16")), 2) as gke:
        found = ask_in_vain("v6e-16", num_slices=3)
        assert found.summary == "the cluster has no v6e-16; the autoscaler has been asked for one, and is adding nodes"
        assert "kubectl describe pod" in found.fix
        wait_until(lambda: gke.slices)
        assert [asked_for(gke, name, 1) for name in ("v5e-8", "v6e-8", "v4-128")] == [1, 1, 1]
        found = failure_of(tpu_ray.reserve, "v4-32", timeouts=IMPATIENT)
        assert found.summary == "the cluster has no v4-32; the autoscaler has no group that may add one"
        assert "tpu-ray manifest v4-32 --worker-group" in found.fix
        assert gke.slices == {"tpu-v5e-8": 1, "tpu-v6e-8": 1, "tpu-v6e-16": 3, "tpu-v4-128": 1}
        assert not live_placement_groups()


@pytest.mark.parametrize("version", [1, 2])
def test_a_group_without_labels_is_scaled_too(version):
    cluster = cluster_with("v4-32", 4)
    del cluster["spec"]["workerGroupSpecs"][0]["labels"]
    with kuberay(cluster, version) as gke:
        if version == 1:
            wait_until(lambda: b"autoscaler_report" in (_internal_kv_get("__autoscaling_status") or b""))
        assert ask_in_vain("v4-32").summary.endswith("is adding nodes")
        assert wait_until(lambda: gke.slices) == {"tpu-v4-32": 1}


def test_the_monitor_of_a_plain_head_is_not_taken_for_an_autoscaler():
    with without_autoscaling():
        wait_until(lambda: b"autoscaler_report" in (_internal_kv_get("__autoscaling_status") or b""))
        assert failure_of(tpu_ray.reserve, "v4-32", timeouts=IMPATIENT).summary == "the cluster has no v4-32"
        assert not ray.util.placement_group_table()
