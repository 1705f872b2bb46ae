"""Ray's and JAX's own code reads the stand-in for metadata, and the variables that a runtime is given."""

import os
from dataclasses import replace
from types import SimpleNamespace

import pytest
from jax._src.clusters.cloud_tpu_cluster import GceTpuCluster
from ray._private.accelerators import tpu as ray_tpu
from ray.util.tpu import get_tpu_coordinator_env_vars

from tests.standins.hosts import healthy_hosts
from tests.standins.metadata import fake_metadata, gce_values
from tpu_ray.gang import preflight
from tpu_ray.gang.runtime_config import runtime_configs
from tpu_ray.gang.spec import GangSpec
from tpu_ray.host.probes.gather import layered
from tpu_ray.slices.identity import is_listed, variables_from_metadata
from tpu_ray.slices.shape import resolve_slice

V4 = resolve_slice("v4-16")


def address_of(index, worker):
    return f"127.0.{index}.{worker + 1}"


@pytest.fixture
def become(monkeypatch):
    """Has every reader of metadata ask the stand-in, which then answers as to one worker of one slice."""
    with fake_metadata() as server:
        for name in filter(is_listed, list(os.environ)):
            monkeypatch.delenv(name)
        monkeypatch.setenv("GCE_METADATA_IP", server.address)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        endpoint = ray_tpu.GCE_TPU_ACCELERATOR_ENDPOINT.replace("metadata.google.internal", server.address)
        assert server.address in endpoint
        monkeypatch.setattr(ray_tpu, "GCE_TPU_ACCELERATOR_ENDPOINT", endpoint)

        def become(index, worker, slices, old_endpoints=False):
            peers = [address_of(index, own) for own in range(V4.hosts)]
            multislice = (index, slices, address_of(0, 0)) if slices > 1 else None
            for key, value in gce_values(V4, worker, peers, old_endpoints, f"part-{index}", multislice).items():
                server.set(key, value)
            return variables_from_metadata(server.env)

        yield become


def as_jax_sees_it():
    return (
        GceTpuCluster.get_process_id(),
        GceTpuCluster.get_process_count(),
        GceTpuCluster.get_coordinator_address(9, 1),
    )


@pytest.mark.parametrize("old_endpoints", [True, False])
def test_ray_and_jax_take_a_host_for_the_one_that_we_do(become, old_endpoints):
    ours, ray = become(2, 1, 3, old_endpoints), ray_tpu.TPUAcceleratorManager
    assert ray.get_current_node_tpu_name() == ours["TPU_NAME"] == "part-2"
    assert ray.get_current_node_tpu_worker_id() == int(ours["TPU_WORKER_ID"]) == 1
    assert ray.get_current_node_tpu_pod_type() == ours["TPU_ACCELERATOR_TYPE"] == "v4-16"
    assert ray.get_current_node_tpu_topology() == ours["TPU_TOPOLOGY"] == "2x2x2"
    assert ",".join(GceTpuCluster._get_worker_list_in_slice()) == ours["TPU_WORKER_HOSTNAMES"] == "127.0.2.1,127.0.2.2"
    assert as_jax_sees_it() == (5, 6, "127.0.0.1:1")


def start(become, monkeypatch, slices, held, inherited, isolated=False):
    """Preflight's findings, and for each rank its slice, its worker id and what its runtime's environment has."""
    places = [(index, worker) for index in held for worker in range(V4.hosts)]
    facts = []
    for host, place in zip(healthy_hosts(V4, len(held)), places, strict=True):
        variables, hidden = layered(inherited, {}, become(*place, slices))
        facts.append(replace(host, address=address_of(*place), variables=variables, hidden_metadata=hidden))
    monkeypatch.setattr(preflight, "_gather", lambda *_: facts)
    spec = GangSpec(V4, num_slices=len(held), isolated=isolated, skip_checks=["network"])
    hosts = SimpleNamespace(nodes=facts, slices=[SimpleNamespace(shape=V4, emulated=False)], ask_one=lambda *_: 8482)
    checked = preflight.run_preflight(hosts, spec)
    configs = runtime_configs(hosts, spec, checked.values, checked.in_multislice)
    return checked.findings, [
        (*place, {name: value for name, value in inherited.items() if name not in stale} | config.fresh_variables)
        for place, stale, config in zip(places, checked.stale_variables, configs, strict=True)
    ]


EXPORTED = {"MEGASCALE_NUM_SLICES": "9", "MEGASCALE_SLICE_ID": "8", "MEGASCALE_COORDINATOR_ADDRESS": "127.9.9.9"}


@pytest.mark.parametrize("inherited", [{}, EXPORTED], ids=["bare", "hidden by the environment"])
@pytest.mark.parametrize("held", [[0], [2], [1, 2], [2, 0, 1]], ids=str)
def test_a_gang_waits_for_the_slices_that_it_holds_and_no_other(become, monkeypatch, held, inherited):
    findings, runtimes = start(become, monkeypatch, 3, held, inherited)
    assert findings == []
    for rank, (index, worker, env) in enumerate(runtimes):
        become(index, worker, 3)
        with monkeypatch.context() as patch:
            for name, value in env.items():
                patch.setenv(name, value)
            assert as_jax_sees_it() == (rank, len(runtimes), f"{address_of(held[0], 0)}:1")
        assert env == get_tpu_coordinator_env_vars(address_of(held[0], 0), len(held), held.index(index))


def test_an_isolated_host_is_its_own_only_slice(become, monkeypatch):
    findings, runtimes = start(become, monkeypatch, 3, [1, 2], {}, isolated=True)
    assert findings == []
    for index, worker, env in runtimes:
        assert env.items() >= get_tpu_coordinator_env_vars(address_of(index, worker), 1, 0).items()


@pytest.mark.parametrize("inherited", [{}, EXPORTED], ids=["bare", "leftovers"])
def test_a_slice_that_metadata_joins_to_no_other_is_told_nothing(become, monkeypatch, inherited):
    assert [env for _, _, env in start(become, monkeypatch, 1, [0], inherited)[1]] == [{}, {}]
