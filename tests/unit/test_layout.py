"""Meshes and specs, as far as they need no framework."""

import re

import pytest

from tpu_ray import TrainConfig, specs_by_path
from tpu_ray.core.errors import InputError
from tpu_ray.diagnosis.layout import describe_layout, diagnose_layout
from tpu_ray.frameworks.batches import flat_metrics
from tpu_ray.frameworks.partitioning import StateArray, place_arrays
from tpu_ray.slices.layout import Layout, plain_spec
from tpu_ray.slices.shape import resolve_slice

V4_32 = resolve_slice("v4-32")
TWO_AXES = Layout.of({"fsdp": -1, "tensor": 2}, False, 16)
STATE = [
    StateArray("opt/mu/up", (64, 128), 4, "optimizer", follows="params/up"),
    StateArray("opt/row/up", (2048,), 4, "optimizer"),
    StateArray("opt/count", (), 4, "optimizer"),
    StateArray("params/up", (64, 128), 4, "parameter"),
    StateArray("params/down", (128, 64), 4, "parameter", declared=("tensor", None)),
    StateArray("params/bias", (6,), 4, "parameter"),
]


def layout_of(mesh, batch_size=32, num_slices=1, **others):
    return TrainConfig(steps=1, batch_size=batch_size, mesh=mesh, **others).layout(V4_32, num_slices)


def specs(asked, layout=TWO_AXES):
    return {array.name: plain_spec(array.spec) for array in place_arrays(STATE, asked, layout) if any(array.spec)}


@pytest.mark.parametrize(
    ("mesh", "num_slices", "axes", "row_parts"),
    [
        (None, 2, "data=32", 32),
        ({"fsdp": -1}, 1, "data=1 x fsdp=16", 16),
        ({"tensor": 2, "expert": 2, "fsdp": -1}, 2, "data=2 x fsdp=4 x expert=2 x tensor=2", 8),
        ({"data": -1, "tensor": 8}, 2, "data=4 x tensor=8", 4),
    ],
)
def test_slices_multiply_data_and_rows_are_split_over_data_and_fsdp(mesh, num_slices, axes, row_parts):
    layout = layout_of(mesh, batch_size=row_parts, num_slices=num_slices)
    assert (str(layout), layout.row_parts) == (axes, row_parts)


@pytest.mark.parametrize(
    ("mesh", "message"),
    [
        ({"fsdp": -1, "tensor": 3}, "mesh is fsdp=-1 x tensor=3, which can't be made of a slice's 16 devices"),
        ({"tensor": 2}, "Set one axis to -1"),
        ({"fsdp": -1, "tensor": -1}, "only one axis can be -1, not fsdp and tensor"),
        ({"fsdp": 0}, "the axis fsdp needs a size above 0"),
        ({"fsdp": 2.0}, "the axis fsdp needs a size above 0"),
        ({"my axis": 16}, "an axis called 'my axis'"),
        ("fsdp", "gives each axis's size"),
        ({"fsdp": 8, "tensor": 2}, "12, which does not divide among the 8 parts of data=1 x fsdp=8 on v4-32. Use 8 or"),
    ],
)
def test_a_mesh_that_cannot_work_is_refused(mesh, message):
    with pytest.raises(InputError, match=re.escape(message)):
        layout_of(mesh, batch_size=12)


def test_the_defaults_are_the_models_metadata_and_then_the_fsdp_rule():
    by_rule = {"params/up": (None, "fsdp"), "opt/mu/up": (None, "fsdp"), "opt/row/up": ("fsdp",)}
    assert specs({}) == by_rule | {"params/down": ("tensor", None)}
    assert specs({}, Layout.of(None, False, 16)) == {}
    assert specs({}, Layout.of(None, True, 16))["params/down"] == ("data", None)
    assert specs({}, layout_of({"data": -1, "tensor": 1}, sharding="fsdp")).keys() == {"params/down"}


def test_optimizer_state_follows_its_parameter_even_past_an_anchored_pattern():
    found = specs({"": specs_by_path({"^params/up$": ("tensor", "fsdp"), "up|down": ()})})
    assert found == {"params/up": ("tensor", "fsdp"), "opt/mu/up": ("tensor", "fsdp"), "opt/row/up": ("fsdp",)}


def test_a_subtrees_spec_spares_its_counters_and_gives_way_to_a_longer_path():
    found = specs({"opt": ("tensor",), "params": (), "params/up": (None, ("fsdp", "tensor"))})
    assert found == {"opt/mu/up": ("tensor", None), "opt/row/up": ("tensor",), "params/up": (None, ("fsdp", "tensor"))}


def test_a_rule_with_an_optional_axis_is_left_out_of_a_mesh_without_it():
    asked = {"": specs_by_path({"up": ("expert", None), "down": ("fsdp", None)}, optional=["expert"])}
    assert specs(asked)["params/up"] == (None, "fsdp")


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"params/up": ("model",)}, r"params/up.*has no axis model"),
        ({"params/bias": ("fsdp",)}, r"params/bias, of shape \[6\].*length 6, which fsdp=8 does not divide"),
        ({"params/up": ("fsdp", "fsdp")}, r"params/up.*the axis fsdp can split only one"),
        ({"params/bias": (None, "tensor")}, r"params/bias.*no dimension 1 for the axis tensor"),
        ({"params/up": "fsdp"}, r"params/up.*that is no spec"),
        ({"params/upp": ("fsdp",)}, r"names params/upp, which the state does not have.*params/up,"),
        ({"": specs_by_path({"kernel": ("fsdp",)})}, r"'kernel' matches no weight"),
    ],
)
def test_a_spec_that_cannot_work_is_refused_with_its_array_and_axis(asked, message):
    with pytest.raises(InputError, match=message):
        specs(asked)


def test_the_layout_is_shown_with_like_arrays_on_one_row():
    lines = [
        " ".join(line.split()) for line in describe_layout(TWO_AXES, place_arrays(STATE, {}, TWO_AXES)).split("\n")
    ]
    assert lines[0].startswith(
        "Mesh data=1 x fsdp=8 x tensor=2; rows are split over data and fsdp; each device holds 25."
    )
    assert "params/up and 1 alike [64, 128] (None, fsdp) 8.00 KiB" in lines


@pytest.mark.parametrize(
    ("layout", "shape", "expected"),
    [
        (Layout.of({"fsdp": -1}, False, 16), (50257, 8), ["table, [50257, 8] and 1.53 MiB, is whole on every device"]),
        (Layout.of({"fsdp": -1}, False, 16), (257, 8), []),
        (Layout.of({"data": -1}, False, 16), (50257, 8), []),
        (Layout.of(None, False, 16), (50257, 8), []),
        (TWO_AXES, (64, 64), ["the axis tensor splits neither"]),
        (Layout.of(None, True, 8, 2), (64, 64), ["the state is split across slices"]),
        (Layout.of({"fsdp": -1}, False, 8, 2), (64, 64), []),
    ],
)
def test_a_wasteful_layout_brings_a_warning(layout, shape, expected):
    found = list(diagnose_layout(layout, place_arrays([StateArray("table", shape, 4, "parameter")], {}, layout)))
    assert [own.summary[: len(start)] for own, start in zip(found, expected, strict=True)] == expected
    assert all(own.severity == "warning" for own in found)


def test_nested_metrics_are_flattened_and_never_overwrite_each_other():
    assert flat_metrics({"loss": 1, "moe": {"load": [2, 3]}}) == {"loss": 1, "moe/load/0": 2, "moe/load/1": 3}
    with pytest.raises(TypeError, match="both called 'a/b'"):
        flat_metrics({"a/b": 1, "a": {"b": 2}})
