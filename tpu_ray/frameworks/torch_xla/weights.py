"""Brings existing weights onto the devices. Each host reads only what its own devices hold."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch

from tpu_ray.core.errors import InputError
from tpu_ray.frameworks.protocol import TakenWeights
from tpu_ray.frameworks.stored import StoredArray, StoredArrays, as_box, require_castable
from tpu_ray.frameworks.torch_xla import shards
from tpu_ray.frameworks.torch_xla.state import Contents, State
from tpu_ray.frameworks.torch_xla.tensors import from_numpy


def load_into(stored: StoredArrays, like: Any, rename: Callable[[str], str | None]) -> Any:
    """Fills a module, or a dict of tensors, in place. A tied weight may be stored under any of its names."""
    tensors = like.state_dict(keep_vars=True) if isinstance(like, torch.nn.Module) else like
    names = defaultdict(list)
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            if tensors is like:
                raise InputError(
                    f"`like` is a module or a dict of tensors, but its {name} is a {type(tensor).__name__}."
                )
        elif (theirs := rename(name)) is not None:
            names[tensor].append(theirs)
    found = [(own[0], tensor, stored.find(tuple(tensor.shape), *own)) for tensor, own in names.items()]
    shards.settle()
    for name, tensor, array in found:
        _load(name, tensor, array)
    return like


def take_weights(stored: StoredArrays, state: State) -> TakenWeights:
    contents = Contents(state)
    weights = {name: tensor for name, tensor in contents.tensors.items() if contents.is_weight(name)}
    found = {name: stored.find(tuple(tensor.shape), name) for name, tensor in weights.items()}
    shards.settle()
    return TakenWeights(list(found), [name for name, array in found.items() if _load(name, weights[name], array)])


def _load(name: str, tensor: torch.Tensor, array: StoredArray) -> bool:
    """True if the type was the tensor's own."""
    room = shards.room_for(tensor)
    indices, parts = zip(*room.indexed(), strict=True)
    found: list[torch.Tensor] = list(map(from_numpy, array.read([as_box(index, room.shape) for index in indices])))
    require_castable(name, found[0].is_floating_point(), tensor.is_floating_point())
    for part, values in zip(parts, found, strict=True):
        part.copy_(values)
    shards.fill(tensor, room)
    return found[0].dtype == tensor.dtype
