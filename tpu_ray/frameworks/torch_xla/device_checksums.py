"""The sums of `checksums.py`, worked out where the tensors lie. torch has no view of an XLA tensor's bits."""

from collections.abc import Mapping
from operator import add, and_
from typing import Any

import numpy as np
import torch
import torch_xla
import torch_xla.core.xla_builder as xb
import torch_xla.core.xla_op_registry as xor
import torch_xla.distributed.spmd as xs

from tpu_ray.frameworks.torch_xla.checksums import MODULUS, ODD, axis_weights

# Not those that a TPU stores otherwise than the host does, such as 64-bit numbers.
_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.int32, torch.int16, torch.int8, torch.uint8)
_WORDS = {1: xb.Type.U8, 2: xb.Type.U16, 4: xb.Type.U32}


def _lower(array: Any, dtype: torch.dtype) -> Any:
    builder, sizes = array.builder(), array.shape().sizes

    def word(value: int | np.uint32) -> Any:
        return xb.Op.scalar(builder, int(np.uint32(value).view(np.int32)), xb.Type.S32).bitcast(xb.Type.U32)

    words = array.cast(xb.Op.from_torch_type(dtype)).bitcast(_WORDS[dtype.itemsize]).cast(xb.Type.U32)
    # The builder's `>>` fails, so this divides. On the host, a last axis counts the words of a number: here, one.
    terms = (words ^ words / word(2**16)) * word(axis_weights(slice(0, 1), len(sizes))[0])
    for axis, length in enumerate(sizes):
        mixed = (xb.Op.iota(builder, xb.mkshape(xb.Type.U32, [length]), 0) * word(64) + word(axis + 1)) * word(ODD)
        terms *= ((mixed ^ mixed / word(2**15)) * word(ODD) | word(1)).broadcast_in_dim(sizes, [axis])
    finite = xb.Op.scalar(builder, True, xb.Type.PRED)
    if dtype.is_floating_point:
        exponent = word(int.from_bytes(torch.tensor([torch.inf], dtype=dtype).view(torch.uint8).numpy(), "little"))
        finite = ((words & exponent) != exponent).reduce_all(finite, and_)
    both = terms.reduce_all(word(0), add).bitcast(xb.Type.S32), finite.cast(xb.Type.S32)
    return xb.Op.concat_in_dim([each.reshape([1]) for each in both], 0)


_CHECK = xor.register("check", _lower)


def check_on_devices(tensors: Mapping[str, torch.Tensor]) -> dict[str, tuple[int, bool]]:
    """The checksum of each that the devices can sum, and whether it is finite. All hosts of a mesh must call it."""
    native, results = torch_xla._XLAC, {}
    on_every_device = native.OpSharding([], [], [], int(xs.ShardingType.REPLICATED))
    for name, tensor in tensors.items():
        if tensor.device.type == "xla" and tensor.dtype in _DTYPES and tensor.numel():
            result = _CHECK(tensor, dtype=tensor.dtype)
            native._xla_mark_sharding(result, on_every_device)
            # One at a time, so that tensors of a kind share a small program, however deep the model is.
            # Each is waited for: the CPU's devices deadlock when many programs with collectives are under way.
            native._xla_sync_multi([result], [], wait=True)
            total, finite = result.cpu().tolist()
            results[name] = total % MODULUS, bool(finite)
    return results
