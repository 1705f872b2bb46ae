"""Ray nodes that do not say they are emulated take the path for real TPUs. With no chips, it must fail and say why."""

import pytest
import ray

import tpu_ray
from tests.failures import failure_of
from tests.pod.pods import live_placement_groups
from tests.pod.scraping import exporting_often, scrape_when
from tpu_ray.cluster.local import registry
from tpu_ray.cluster.local.node import LocalNode
from tpu_ray.emulator.hardware import host_variables, install_chips
from tpu_ray.slices.shape import resolve_slice


@pytest.fixture(scope="module")
def cloud():
    """Adds a plain Ray node with a TPU VM's variables to a running cluster."""
    machines = []
    with exporting_often(), tpu_ray.emulate("v6e-1", dashboard=False) as pod:

        def add_host(name, worker_id, chips, **variables):
            shape = resolve_slice(name).as_seen(None, chips)
            machines.append(machine := LocalNode(registry.pods()[pod.address], "vm"))
            install_chips(machine.folder / "root", shape)
            variables |= {"TPU_RAY_HOST_ROOT": str(machine.folder / "root")}
            own = host_variables(shape, f"real-{name}", worker_id) | variables
            machine.boot(own, head=False, gcs_address=pod.address, num_cpus=1, resources={"TPU": chips})
            machine.start_ray()

        yield add_host
        for machine in machines:
            machine.kill()


def test_a_slices_nodes_decide_what_its_name_leaves_open(cloud):
    for worker_id in range(2):
        cloud("v5e-8", worker_id, chips=4)
    # These two VMs share one address, which preflight would rightly refuse.
    options = {"skip_checks": ["variables", "network"]}
    with tpu_ray.reserve("v5e-8", framework=None, **options) as gang:
        assert gang.num_hosts == 2
        assert len(live_placement_groups()) == 1
        gang.run(tpu_ray.report, 3)
        [step] = scrape_when(ray.get_runtime_context().get_job_id(), step=3)["step"]
        assert (step.labels["slice"], step.labels["emulated"]) == ("real-v5e-8", "false")


def test_jax_never_falls_back_to_the_cpu(cloud, tmp_path):
    cloud("v4-8", 0, chips=4, JAX_PLATFORMS="cpu")
    # As on a host where libtpu is missing. The real one, given no chips, is not to be started in a test.
    (tmp_path / "libtpu.py").write_text("raise ImportError('no libtpu')")
    found = failure_of(tpu_ray.reserve, "v4-8", env={"PYTHONPATH": str(tmp_path)})
    assert (found.cause, found.hosts) == ("bad_environment", [0])
    assert "Unable to initialize backend 'tpu'" in found.evidence

    forced = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4", "PYTHONPATH": str(tmp_path)}
    found = failure_of(tpu_ray.reserve, "v4-8", env=forced, skip_checks=["variables"])
    assert (found.cause, found.summary) == ("cpu_fallback", "the platform is cpu, not tpu")


def test_a_doubled_worker_id_makes_a_slice_unusable(cloud):
    for _ in range(2):
        cloud("v4-16", 0, chips=4)
    found = failure_of(tpu_ray.reserve, "v4-16", timeouts={"slice_join_s": 0})
    assert (found.cause, found.hosts) == ("bad_environment", [0])
    assert "worker 1 missing, worker 0 doubled" in found.summary
    assert ray.available_resources()["TPU"] == ray.cluster_resources()["TPU"]
