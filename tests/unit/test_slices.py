"""Slice names, and the slices that nodes add up to."""

from contextlib import suppress
from math import prod

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpu_ray.core.errors import InputError
from tpu_ray.diagnosis.availability import why_unavailable
from tpu_ray.slices.generations import GENERATIONS
from tpu_ray.slices.inventory import TpuNode, group_into_slices
from tpu_ray.slices.shape import resolve_slice, shapes_of


@pytest.mark.parametrize(
    ("name", "topology", "hosts", "chips", "devices"),
    [
        ("v2-8", "2x2", 1, 4, 8),
        ("v3-2048", "32x32", 256, 1024, 2048),
        ("v4-32", "2x2x4", 4, 16, 16),
        ("v4-1536", "8x8x12", 192, 768, 768),
        ("v4-4096", "8x16x16", 512, 2048, 2048),
        ("v5e-1", "1x1", 1, 1, 1),
        ("v5e-8", "2x4", 1, 8, 8),
        ("v5e-16", "4x4", 4, 16, 16),
        ("v5p-384", "4x4x12", 48, 192, 192),
        ("v5p-768", "4x8x12", 96, 384, 384),
        ("v5p-896", "4x4x28", 112, 448, 448),
        ("v5p-12288", "16x16x24", 1536, 6144, 6144),
        ("v6e-256", "16x16", 64, 256, 256),
        ("tpu7x-16", "2x2x2", 2, 8, 16),
        ("tpu7x-18432", "16x24x24", 2304, 9216, 18432),
    ],
)
def test_names_resolve(name, topology, hosts, chips, devices):
    shape = resolve_slice(name)
    assert (shape.name, shape.topology_name, shape.hosts, shape.chips, shape.devices) == (
        name,
        topology,
        hosts,
        chips,
        devices,
    )


def test_memory_and_speed():
    shape = resolve_slice("v4-32")
    assert (shape.hbm_bytes_per_device, shape.peak_flops) == (30.75 * 2**30, 16 * 275e12)


@pytest.mark.parametrize(
    "spellings",
    [
        ("v4-32", "V4-32", "tpu-v4-32", " v4_32 "),
        ("v5e-16", "v5litepod-16", "v5lite-16"),
        ("tpu7x-16", "v7x-16", "TPU7x-16"),
    ],
)
def test_spellings(spellings):
    assert {resolve_slice(name).name for name in spellings} == {spellings[0]}


@pytest.mark.parametrize(
    ("name", "nearest"), [("v4-4", "v4-8"), ("v4-33", "v4-32"), ("v5-16", "v5e-16"), ("v6e-2", "v6e-4")]
)
def test_a_wrong_name_lists_the_nearest(name, nearest):
    with pytest.raises(InputError, match=f"nearest valid names: .*{nearest}"):
        resolve_slice(name)


def test_every_shape_is_found_by_each_of_its_names_and_its_bounds_multiply_out():
    for generation in GENERATIONS.values():
        for shape in shapes_of(generation):
            assert {resolve_slice(name) for name in (shape.name, shape.pod_type, shape.accelerator_type)} == {shape}
            assert (prod(shape.host_bounds), prod(shape.chips_per_host_bounds)) == (shape.hosts, shape.chips_per_host)


@given(st.text() | st.from_regex(r"(tpu-?)?v?\d[a-z]{0,2}-\d{1,12}", fullmatch=True))
def test_any_text_is_a_shape_or_a_clear_error(text):
    with suppress(InputError):
        assert resolve_slice(text).hosts >= 1


def nodes(slice_name, pod_type, workers, topology="", tpus=4, **state):
    labels = {"ray.io/tpu-slice-name": slice_name, "ray.io/tpu-pod-type": pod_type, "ray.io/tpu-topology": topology}
    return [
        TpuNode(f"{slice_name}{n}", "a", 1, labels | {"ray.io/tpu-worker-id": str(n)}, {"TPU": tpus}, **state)
        for n in workers
    ]


def test_live_nodes_decide_what_the_name_leaves_open():
    twisted, one_vm, two_vms, doubled_count = group_into_slices(
        nodes("a", "v5p-512", range(64), "4x4x16")
        + nodes("b", "v6e-8", [0], "2x4", tpus=8)
        + nodes("c", "v6e-8", [1, 0], "2x4")
        + nodes("d", "v7x-16", [0, 1], "2x2x2", tpus=8)
    )
    assert twisted.shape.topology == (4, 4, 16)
    assert [(live.shape.hosts, live.state) for live in (one_vm, two_vms, doubled_count)] == [
        (1, "free"),
        (2, "free"),
        (2, "free"),
    ]
    assert [node.worker_id for node in two_vms.members] == [0, 1]


def test_halves_of_two_slices_are_not_one_slice():
    slices = group_into_slices(nodes("a", "v4-32", [0, 1]) + nodes("b", "v4-32", [2, 3]))
    found = why_unavailable(slices, resolve_slice("v4-32"), 1)
    assert [(finding.cause, finding.hosts) for finding in found] == [("host_missing", [2, 3]), ("host_missing", [0, 1])]


def test_a_replacement_node_makes_a_slice_whole_while_the_old_one_is_leaving():
    assert group_into_slices(nodes("a", "v4-16", [0]) + nodes("a", "v4-16", [1], leaving=True))[0].missing == [1]
    assert group_into_slices(nodes("a", "v4-16", [0, 1]) + nodes("a", "v4-16", [1], leaving=True))[0].state == "free"
