"""The surroundings in which a workload's `export` runs: as if on one machine, and without lasting effect."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.distributed as dist

from tpu_ray.frameworks.torch_xla.state import Contents, State, replace_data, submodules


@contextmanager
def without_process_group() -> Iterator[None]:
    """transformers, for one, saves only on the group's rank 0, and no other host would join a barrier."""
    group, dist.GroupMember.WORLD = dist.GroupMember.WORLD, None
    try:
        yield
    finally:
        dist.GroupMember.WORLD = group


@contextmanager
def lent_on_cpu(state: State, wholes: Mapping[str, torch.Tensor]) -> Iterator[None]:
    """Gives the state's tensors this data for a while, and then undoes whatever was done to its modules.

    It is the same modules and not copies, since a workload may reach them through attributes of its own.
    """
    contents = Contents(state)
    modules = [(module, type(module), _attributes(module)) for module in submodules(state)]
    # Removing a parametrization deletes a property of the module's class.
    properties = [(kind, *item) for _, kind, _ in modules for item in vars(kind).items() if type(item[1]) is property]
    trainable = {name: tensor.requires_grad for name, tensor in contents.tensors.items() if tensor.is_leaf}
    # Each swap leaves the device's data in `wholes`, and the second brings it back.
    for name, tensor in contents.tensors.items():
        replace_data(tensor, wholes[name])
    try:
        yield
    finally:
        for module, kind, attributes in modules:
            object.__setattr__(module, "__class__", kind)
            object.__setattr__(module, "__dict__", attributes)
        for kind, name, own in properties:
            setattr(kind, name, own)
        for name, tensor in contents.tensors.items():
            replace_data(tensor, wholes[name])
            if name in trainable:
                tensor.requires_grad_(trainable[name])
        contents.set_values(contents.values)


def _attributes(module: torch.nn.Module) -> dict[str, object]:
    """Its children, parameters, buffers and hooks are all in containers among these."""
    return {name: copy.copy(own) if isinstance(own, dict | list | set) else own for name, own in vars(module).items()}
