"""Whoever does what preflight says about a variable is rid of the finding, and gets no other."""

import re
from dataclasses import replace
from functools import cache
from itertools import product

import pytest

from tests.standins.hosts import healthy_hosts
from tests.standins.metadata import fake_metadata, gce_values
from tpu_ray.diagnosis.checks.common import PodFacts
from tpu_ray.diagnosis.checks.variables import check_variables
from tpu_ray.host.probes.gather import layered
from tpu_ray.slices.identity import CHIP_BOUNDS, HOST_BOUNDS, VISIBLE_CHIPS, variables_from_metadata
from tpu_ray.slices.shape import resolve_slice

MISTAKES = [
    *({name: value} for name in ("TPU_WORKER_ID", "CLOUD_TPU_TASK_ID") for value in ("7", "two")),
    *({name: value} for name in (*HOST_BOUNDS, *CHIP_BOUNDS) for value in ("1,1,1", "4,1,1", "2x2")),
    *({name: "0"} for name in VISIBLE_CHIPS),
    *({"TPU_WORKER_HOSTNAMES": value} for value in ("localhost", "a,b,,d", "a,b,b,d", "a,b,c,d")),
    *({"TPU_PROCESS_ADDRESSES": value} for value in ("localhost:8476", "a:1,b:1", "a,b,c,d", "a:1,b:1,c:1,d:1")),
    {"TPU_PROCESS_ADDRESSES": "localhost:8476", "TPU_PROCESS_PORT": "8476", "CLOUD_TPU_TASK_ID": "0"},
    *({name: value} for name in ("TPU_PROCESS_PORT", "MEGASCALE_PORT") for value in ("8476", "99999")),
    *({"TPU_TOPOLOGY": value} for value in ("2x2x2", "4x2x2")),
    *({"TPU_ACCELERATOR_TYPE": value} for value in ("v4-8", "v9z-8")),
    *({name: value} for name in ("MEGASCALE_NUM_SLICES", "MEGASCALE_SLICE_ID") for value in ("1", "5")),
    {"MEGASCALE_NUM_SLICES": "1", "MEGASCALE_SLICE_ID": "0", "MEGASCALE_COORDINATOR_ADDRESS": "gone"},
    {"LIBTPU_INIT_ARGS": "--xla_tpu_x=true"},
    {"JAX_PLATFORMS": "cpu"},
    {"TPU_SKIP_MDS_QUERY": "1"},
]


@cache
def metadata_of(shape, slices):
    """By rank, as preflight reads it."""
    found = []
    with fake_metadata() as server:
        for index, worker in product(range(slices), range(shape.hosts)):
            peers = [f"10.0.{index}.{own + 1}" for own in range(shape.hosts)]
            multislice = (index, slices, "10.0.0.1") if slices > 1 else None
            for key, value in gce_values(shape, worker, peers, name=f"part-{index}", multislice=multislice).items():
                server.set(key, value)
            found.append(variables_from_metadata(server.env))
    return found


class Pod:
    """The last `held` of the platform's slices, so that the gang's numbers are not the platform's."""

    def __init__(self, platform, shape, slices, held):
        self.shape, self.held, self.hosts = shape, held, healthy_hosts(shape, held)
        self.user_env = {}
        self.envs = [
            {name: each.value for name, each in host.variables.items()} if platform == "GKE" else {}
            for host in self.hosts
        ]
        everyones = metadata_of(shape, slices)[-len(self.hosts) :] if platform == "GCE" else [{}] * len(self.hosts)
        self.metadata = [dict(own) for own in everyones]

    def findings(self, held=None):
        facts = []
        for host, own, metadata in zip(self.hosts, self.envs, self.metadata, strict=True):
            env = own | self.user_env
            variables, hidden = layered(env, self.user_env, {} if "TPU_SKIP_MDS_QUERY" in env else metadata)
            facts.append(replace(host, variables=variables, hidden_metadata=hidden))
        held = held or self.held
        return list(check_variables(PodFacts(facts[: held * self.shape.hosts], self.shape, "jax", held, False)))

    def follow(self, finding):
        """With no more than the finding says, and the names of the slice's hosts."""
        taken_out = " ".join(re.findall(r"(?:Take|keep) (.+?) out of", finding.fix)).split()
        for name in taken_out:
            self.user_env.pop(name, None)
        commands = re.findall(r"`(export|unset) ([^`]+)`", finding.fix)
        assert taken_out or commands, finding
        for (verb, words), rank in product(commands, finding.hosts):
            if verb == "unset":
                self.envs[rank] = {name: value for name, value in self.envs[rank].items() if name not in words.split()}
            else:
                name, _, value = words.partition("=")
                self.envs[rank][name] = self._filled_in(name, value, rank, finding)

    def _filled_in(self, name, value, rank, finding):
        first = rank - rank % self.shape.hosts
        if value == "...":
            others = [int(own) for own in re.findall(r"the value on host (\d+)", finding.fix)]
            others += [own for own in range(first, first + self.shape.hosts) if own not in finding.hosts]
            return (self.metadata[others[0]] | self.envs[others[0]])[name]
        if example := re.match(r"HOST0(:\d+)?,", value):
            peers = self.hosts[rank].value("TPU_WORKER_HOSTNAMES").split(",")
            return ",".join(peer + (example[1] or "") for peer in peers)
        return value


def spoil(pod, where, values):
    layers = {"one host": [pod.envs[2]], "all hosts": pod.envs, "user": [pod.user_env], "metadata": pod.metadata}
    for layer in layers[where]:
        layer.update(values)


@pytest.mark.parametrize("where", ["one host", "all hosts", "user"])
@pytest.mark.parametrize(
    ("platform", "name", "slices", "held"),
    [
        *(("GCE", "v4-32", slices, held) for slices, held in ((1, 1), (2, 1), (3, 2))),
        *(("GKE", name, held, held) for name in ("v4-32", "tpu7x-32") for held in (1, 2)),
    ],
)
def test_following_the_advice_leaves_no_finding(platform, name, slices, held, where):
    assert Pod(platform, resolve_slice(name), slices, held).findings() == []
    advised, left = 0, []
    for values in MISTAKES:
        pod = Pod(platform, resolve_slice(name), slices, held)
        spoil(pod, where, values)
        findings = pod.findings()
        for finding in findings:
            pod.follow(finding)
        advised += bool(findings)
        left += [f"{values}: {findings[0].fix} Then: {found.summary}" for found in pod.findings()[:1]]
    assert not left, "\n".join(left)
    assert advised > len(MISTAKES) / 2


@pytest.mark.parametrize(
    "values", [{"TPU_HOST_BOUNDS": "1,1,1"}, {"TPU_WORKER_ID": "7"}, {"TPU_WORKER_HOSTNAMES": "a"}], ids=str
)
def test_a_wrong_value_in_metadata_can_be_overridden(values):
    pod = Pod("GCE", resolve_slice("v4-32"), 2, 1)
    spoil(pod, "metadata", values)
    findings = pod.findings()
    for finding in findings:
        pod.follow(finding)
    assert (len(findings), pod.findings()) == (4, [])


def test_advice_for_two_slices_is_no_leftover_for_one():
    pod = Pod("GKE", resolve_slice("v4-32"), 2, 2)
    pod.envs = [{name: value for name, value in own.items() if "MEGASCALE" not in name} for own in pod.envs]
    spoil(pod, "one host", {"MEGASCALE_PORT": "eighty"})
    [finding] = pod.findings()
    pod.follow(finding)
    assert pod.findings() == pod.findings(held=1) == []
