"""A memory reading for each device of this process, in whichever mode it runs."""

import gc
import re
from collections.abc import Iterator
from math import prod

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.runtime as xr

from tpu_ray.core.messages import DeviceMemory
from tpu_ray.frameworks.protocol import RuntimeConfig
from tpu_ray.frameworks.torch_xla.libtpu_metrics import read_hbm

_TILES = re.compile(r"devices=\[([\d,]+)\]")


def device_names() -> list[str]:
    return [name.lower() for name in torch_xla._XLAC._xla_get_runtime_devices()]


def real_memory(config: RuntimeConfig) -> list[DeviceMemory]:
    # Starting the devices here would rule out a `launch` or `use_spmd` that the script has yet to call.
    if not (xr.is_spmd() or torch_xla._XLAC._xla_runtime_is_initialized()):
        names = [f"tpu:{index}" for index in range(config.shape.devices_per_host)]
        return [DeviceMemory(config.rank, name, None, None, None, emulated=False) for name in names]
    names = device_names()
    figures: list[tuple[int | None, int | None, int | None]]
    if xr.is_spmd():  # torch_xla then has only a virtual device, of which it knows nothing.
        figures = [(used, limit, None) for used, limit in read_hbm(len(names))]
    else:
        figures = [_allocator_figures(index) for index in range(len(names))]
    return [DeviceMemory(config.rank, name, *own, emulated=False) for name, own in zip(names, figures, strict=True)]


def _allocator_figures(index: int) -> tuple[int | None, int | None, int | None]:
    try:
        info = xm.get_memory_info(torch.device("xla", index))
    except RuntimeError:
        return None, None, None
    return info.get("bytes_used"), info.get("bytes_limit"), info.get("peak_bytes_used")


def emulated_memory(config: RuntimeConfig, peaks: dict[int, int]) -> list[DeviceMemory]:
    """The bytes of live tensors, against the generation's usable HBM. `peaks` keeps each device's highest reading."""
    used = [0] * config.shape.devices_per_host
    for tensor in {torch_xla._XLAC._xla_get_tensor_id(tensor): tensor for tensor in _live_tensors()}.values():
        if xr.is_spmd():
            each = _shard_bytes(tensor)
            used = [so_far + each for so_far in used]
        elif tensor.device.index < len(used):
            used[tensor.device.index] += tensor.numel() * tensor.element_size()
    peaks |= {index: max(peaks.get(index, 0), num_bytes) for index, num_bytes in enumerate(used)}
    limit = config.shape.hbm_bytes_per_device
    return [DeviceMemory(config.rank, f"cpu:{i}", own, limit, peaks[i], emulated=True) for i, own in enumerate(used)]


def _live_tensors() -> Iterator[torch.Tensor]:
    """torch_xla keeps no list that Python can read. Views and wrappers are left out: what they show is counted."""
    for found in gc.get_objects():
        kind = type(found)
        is_plain = issubclass(kind, torch.Tensor) and kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        if is_plain and found.is_xla:
            yield found if found._base is None else found._base
            if found.is_leaf and found.grad is not None:
                yield found.grad


def _shard_bytes(tensor: torch.Tensor) -> int:
    tiling = _TILES.search(torch_xla._XLAC._get_xla_sharding_spec(tensor) or "")
    tiles = map(int, tiling[1].split(",")) if tiling else [1] * tensor.dim()
    # A last, extra figure in the tiling counts copies.
    return tensor.element_size() * prod(-(-side // count) for side, count in zip(tensor.shape, tiles, strict=False))
