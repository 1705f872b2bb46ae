"""The checks of a torch_xla state: its checksums, and which arrays are not finite."""

import numpy as np
import pytest

from tests.unit.torch_hosts import (
    Assorted,
    Driven,
    Stacked,
    as_hosts,
    compiles,
    torch_workers,
)

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def whole_slice(tmp_path_factory):
    with torch_workers(1) as workers:
        yield as_hosts(workers, 1, 16, tmp_path_factory.mktemp("slice"))


@pytest.fixture(scope="module")
def two_hosts(tmp_path_factory):
    with torch_workers(2) as workers:
        yield as_hosts(workers, 2, 2, tmp_path_factory.mktemp("hosts"))


def _checksums_of_changes():
    import torch

    from tpu_ray.frameworks.torch_xla.checksums import checksum
    from tpu_ray.frameworks.torch_xla.shards import HostCopy

    for dtype in (torch.bfloat16, torch.float32, torch.int64):
        tensor = torch.arange(1, 10).reshape(3, 3).to(dtype)
        variants = [tensor, tensor.T, tensor.flip(0), tensor.flip(1)]
        for bit in range(8 * tensor.nbytes):
            variants.append(tensor.clone())
            variants[-1].reshape(-1).view(torch.uint8)[bit // 8] ^= 1 << bit % 8
        sums = [checksum(HostCopy.of_whole(variant)) for variant in variants]
        assert sums[0] not in sums[1:]


def test_a_checksum_notices_any_bit_and_a_change_of_order(whole_slice):
    whole_slice(_checksums_of_changes)


def _checks_of_each_kind():
    import torch

    from tpu_ray.frameworks.torch_xla.checksums import checksum, is_finite
    from tpu_ray.frameworks.torch_xla.device_checksums import check_on_devices
    from tpu_ray.frameworks.torch_xla.shards import HostCopy

    engine = Driven(Assorted(), mesh={"fsdp": -1, "tensor": 2}).engine
    specs = {(): (), (32,): (("fsdp",),), (3, 8, 6): ((), ("fsdp",), ("tensor",))}
    kinds = [(torch.float32, shape) for shape in specs]
    kinds += [(own, (3, 8, 6)) for own in (torch.bfloat16, torch.float16, torch.int32, torch.int16, torch.int8)]
    kinds += [(torch.uint8, (32,)), (torch.int64, (32,)), (torch.float64, (32,))]
    tensors, expected = {}, {}
    for dtype, shape in kinds:
        bits = torch.randint(256, (int(np.prod(shape)) * dtype.itemsize,), dtype=torch.uint8).view(dtype).reshape(shape)
        variants = {"any bits": bits}
        if dtype.is_floating_point:
            variants |= {last: bits.nan_to_num() for last in (torch.finfo(dtype).max, -torch.inf, torch.nan)}
        for last, tensor in variants.items():
            if last != "any bits":
                tensor.view(-1)[-1] = last
            name, copy = f"{dtype} {shape} {last}", HostCopy.of_whole(tensor.clone())
            tensors[name], expected[name] = tensor, (checksum(copy), is_finite(copy))
            engine._mesh.place(tensor, specs[shape])
    left = {tensors[name].dtype.itemsize for name in tensors.keys() - check_on_devices(tensors).keys()}
    return engine._check(tensors), expected, left


def test_the_devices_find_the_checksums_that_the_host_would(whole_slice):
    [(found, expected, sizes_left_to_the_host)] = whole_slice(_checks_of_each_kind)
    assert found == expected
    assert sizes_left_to_the_host == {8}


def _cost_of_a_check():
    from torch_xla.debug import metrics

    Driven(Stacked(1, "AdamW")).engine.checksums()
    engine = Driven(Stacked(5, "AdamW")).engine
    fetched, before = metrics.metric_data("InboundData")[1], compiles()
    engine.checksums()
    return metrics.metric_data("InboundData")[1] - fetched, compiles() - before


def test_a_check_fetches_two_words_for_each_tensor_and_compiles_no_more_for_a_deeper_model(whole_slice):
    assert whole_slice(_cost_of_a_check) == [(5 * 2 * 3 * 8, 0)]


def _with_one_bit_changed_on_host_1():
    import torch

    from tpu_ray.frameworks.torch_xla import shards

    engine = Driven(Assorted(), sharded=False).engine
    if torch.distributed.get_rank() == 1:
        copy = shards.copy_to_host(weight := engine.state["model"][0].weight)
        copy.parts[0, 0].view(torch.int32)[-1, -1] ^= 1
        shards.fill(weight, copy)
    return engine.checksums()


def test_hosts_that_differ_in_one_bit_have_other_checksums(two_hosts):
    first, second = two_hosts(_with_one_bit_changed_on_host_1)
    assert [name for name in first if first[name] != second[name]] == ["model/0.weight"]


def _non_finite():
    run = Driven(Assorted(lr=float("inf"), optimizer="SGD"))
    run.engine.checksums()
    before = run.engine.non_finite()
    run.steps(1, 1)
    run.engine.checksums()
    return before, run.engine.non_finite()


def test_arrays_that_are_not_finite_are_named(whole_slice):
    [(before, after)] = whole_slice(_non_finite)
    assert before == []
    assert {"model/0.weight", "average"} <= set(after)
    assert "tally/total" not in after
