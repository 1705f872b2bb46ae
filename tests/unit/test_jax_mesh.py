"""The order of a mesh's devices, from JAX's own helpers on the coordinates of real slices."""

import numpy as np
import pytest

from tests.standins.chips import arranged, devices_of, rows_by_host
from tpu_ray.slices.generations import GENERATIONS
from tpu_ray.slices.layout import Layout
from tpu_ray.slices.shape import resolve_slice, shapes_of

pytestmark = pytest.mark.slow


def test_a_tpus_devices_are_ordered_as_jaxs_own_helpers_order_them(caplog):
    from jax.experimental import mesh_utils

    devices = devices_of(resolve_slice("v4-32"), 2)
    ordered = arranged(Layout.of({"fsdp": 4, "tensor": 4}, False, 16, 2), devices[::-1])
    assert ordered.tolist() == mesh_utils.create_hybrid_device_mesh((1, 4, 4), (2, 1, 1), devices).tolist()
    assert (list(ordered.flat) != devices, caplog.text) == (True, "")


@pytest.mark.parametrize("generation", GENERATIONS)
def test_every_slice_takes_the_usual_meshes_and_its_hosts_share_all_their_rows_or_none(generation):
    for shape in (own for own in shapes_of(GENERATIONS[generation]) if own.chips <= 1024):
        devices = devices_of(shape)
        for tensor in (own for own in (1, 2, 4, 8, 16) if shape.devices % own == 0):
            layout = Layout.of({"fsdp": -1, "tensor": tensor}, True, shape.devices)
            mesh = arranged(layout, devices)
            assert (mesh.shape, set(mesh.flat)) == (tuple(layout.axes.values()), set(devices))
            shards = set(rows_by_host(layout, mesh, layout.row_parts))
            assert sum(map(len, shards)) == layout.row_parts, (shape.name, tensor)


@pytest.mark.parametrize(("name", "tensor", "block"), [("v4-896", 2, [2, 1, 1]), ("v5p-1408", 8, [4, 2, 1])])
def test_where_jax_finds_no_order_the_tensor_axis_gets_neighbours_and_a_warning_says_so(caplog, name, tensor, block):
    shape = resolve_slice(name)
    devices = np.random.default_rng(0).permutation(devices_of(shape, 2)).tolist()
    mesh = arranged(Layout.of({"fsdp": -1, "tensor": tensor}, True, shape.devices, 2), devices)
    assert set(mesh.flat) == set(devices)
    assert [{device.slice_index for device in own.flat} for own in mesh] == [{0}, {1}]
    for group in mesh.reshape(-1, tensor):
        assert (np.ptp([device.coords for device in group], axis=0) + 1).tolist() == block
    [warning] = caplog.messages
    assert "the devices go host by host" in warning
