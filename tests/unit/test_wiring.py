"""What real hosts are told at a start, when slices are joined or hosts isolated."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from tests.standins.hosts import healthy_hosts, with_variables
from tpu_ray.core.messages import Devices
from tpu_ray.diagnosis.agreement import diagnose_devices
from tpu_ray.diagnosis.facts import Source
from tpu_ray.gang import preflight
from tpu_ray.gang.runtime_config import runtime_configs
from tpu_ray.gang.spec import GangSpec
from tpu_ray.slices.shape import resolve_slice

V4, TPU7X = resolve_slice("v4-16"), resolve_slice("tpu7x-16")


@pytest.fixture
def start(monkeypatch):
    """Gives preflight's findings, each runtime's variables, and the ranks that were asked for a port."""

    def start(facts, spec):
        monkeypatch.setattr(preflight, "_gather", lambda *_: facts)
        asked = []
        hosts = SimpleNamespace(
            nodes=facts,
            slices=[SimpleNamespace(shape=spec.shape, emulated=False)],
            ask_one=lambda rank, _: asked.append(rank) or 8482,
        )
        checked = preflight.run_preflight(hosts, spec)
        launches = runtime_configs(hosts, spec, checked.values, checked.in_multislice)
        variables = [{**own, **launch.fresh_variables} for own, launch in zip(checked.values, launches, strict=True)]
        return checked.findings, variables, asked

    return start


def megascale(variables):
    return [tuple(own[f"MEGASCALE_{key}"] for key in ("COORDINATOR_ADDRESS", "PORT", "SLICE_ID")) for own in variables]


@pytest.mark.parametrize(("shape", "port"), [(V4, ""), (TPU7X, ":8090")], ids=["v4", "tpu7x"])
def test_the_coordinator_is_the_first_host_now_held_and_the_platforms_port_stays(start, shape, port):
    spec = GangSpec(shape, num_slices=2, skip_checks=["network"])
    left = {"MEGASCALE_COORDINATOR_ADDRESS": "gone:8090", "MEGASCALE_SLICE_ID": "5", "MEGASCALE_PORT": "8090"}
    facts = [with_variables(host, **left) for host in healthy_hosts(shape, 2)]
    for address in ("10.0.0.1", "10.9.9.9"):
        findings, variables, asked = start([replace(facts[0], address=address), *facts[1:]], spec)
        assert megascale(variables) == [(address + port, "8090", index) for index in "0011"]
        assert (findings, asked) == ([], [0])


@pytest.mark.parametrize("source", [Source.ENVIRONMENT, Source.METADATA])
@pytest.mark.parametrize(
    ("name", "chips"), [("v3-32", "2,2,1"), ("v4-32", "2,2,1"), ("v6e-8", "2,4,1"), ("tpu7x-32", "2,2,1")]
)
def test_an_isolated_host_is_left_with_no_word_of_the_others(start, name, chips, source):
    shape = resolve_slice(name)
    facts = healthy_hosts(shape, 2, source)
    findings, variables, asked = start(facts, GangSpec(shape, num_slices=2, isolated=True))
    assert (findings, asked) == ([], [])
    for host, own in zip(facts, variables, strict=True):
        assert {own[key] for key in ("TPU_PROCESS_BOUNDS", "TPU_HOST_BOUNDS", "HOST_BOUNDS")} == {"1,1,1"}
        assert own["TPU_CHIPS_PER_PROCESS_BOUNDS"] == own["TPU_CHIPS_PER_HOST_BOUNDS"] == chips
        assert (own["TPU_WORKER_HOSTNAMES"], own["TPU_PROCESS_ADDRESSES"]) == ("localhost", "localhost:8471")
        assert (own["TPU_WORKER_ID"], own["CLOUD_TPU_TASK_ID"], own["TPU_PROCESS_PORT"]) == ("0", "0", "8471")
        left = {key: value for key, value in own.items() if key.startswith(("MEGASCALE_", "TPU_VISIBLE_"))}
        alone = {"MEGASCALE_NUM_SLICES": "1", "MEGASCALE_SLICE_ID": "0", "MEGASCALE_PORT": "8081"}
        alone["MEGASCALE_COORDINATOR_ADDRESS"] = host.address + ":8081" * name.startswith("tpu7x")
        assert left == (alone if source is Source.METADATA else {})


def test_isolation_needs_no_sound_list_of_peers_but_still_needs_its_chips(start):
    changes = {"TPU_PROCESS_ADDRESSES": "a:1,b:2,c:3", "TPU_PROCESS_PORT": "8472", "TPU_WORKER_HOSTNAMES": None}
    facts = [with_variables(host, **changes) for host in healthy_hosts(TPU7X)]
    assert start(facts, GangSpec(TPU7X, skip_checks=["network"]))[0][0].cause == "bad_environment"
    findings, variables, _ = start(facts, GangSpec(TPU7X, isolated=True))
    assert (findings, variables[1]["TPU_PROCESS_ADDRESSES"]) == ([], "localhost:8472")

    facts[1] = with_variables(facts[1], Source.USER, TPU_VISIBLE_CHIPS="0")
    [found] = start(facts, GangSpec(TPU7X, isolated=True))[0]
    assert (found.hosts, found.summary) == ([1], "TPU_VISIBLE_CHIPS hides some of the host's chips.")


def test_an_isolated_host_that_came_up_with_the_whole_slice_is_an_error():
    alone, together = Devices("tpu", 0, 1, 4, 4), Devices("tpu", 1, 2, 4, 8)
    assert diagnose_devices([alone, alone], "tpu", 4, isolated=True) is None
    found = diagnose_devices([alone, together], "tpu", 4, isolated=True)
    assert (found.hosts, found.summary) == ([1], "8 devices on 2 host(s) came up, not 4 on 1")


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"isolated": True, "env": {"TPU_WORKER_HOSTNAMES": "a,b"}}, "Take TPU_WORKER_HOSTNAMES out"),
        ({"num_slices": 2, "env": {"MEGASCALE_COORDINATOR_ADDRESS": "a"}}, "each start sets it"),
        ({"isolated": "false"}, "True or False"),
        ({"num_slices": 1.5}, "whole number"),
    ],
)
def test_what_would_undo_the_wiring_is_refused(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        GangSpec(V4, **options)
