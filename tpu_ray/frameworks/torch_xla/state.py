"""A PyTorch workload's state, seen as named tensors and named plain values. Needs torch alone."""

import copy
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.optim import Optimizer
from torch.utils import _pytree as pytree

from tpu_ray.frameworks.partitioning import Role, StateArray
from tpu_ray.frameworks.protocol import Shard
from tpu_ray.workload import Workload, optional_method

State = dict[str, Any]
Offsets = tuple[int, ...]


@dataclass(frozen=True)
class TensorAt:
    """Stands for a tensor among plain values."""

    name: str


@dataclass(frozen=True)
class HostCopy:
    """This host's part of a tensor. A replicated tensor has one part, the whole."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    parts: dict[Offsets, torch.Tensor]
    by_device: tuple[tuple[int, Offsets], ...] = ()
    """For each local device of a split tensor, which copy of which part it holds."""
    sharding: Any = field(default=None, repr=False)

    @property
    def is_split(self) -> bool:
        return bool(self.by_device)

    def indexed(self) -> Iterator[tuple[tuple[slice, ...], torch.Tensor]]:
        for offsets, part in self.parts.items():
            yield tuple(slice(start, start + length) for start, length in zip(offsets, part.shape, strict=True)), part

    def shards(self, name: str) -> dict[Shard, torch.Tensor]:
        return {
            Shard(name, tuple((axis.start, axis.stop) for axis in index), self.dtype.itemsize): part
            for index, part in self.indexed()
        }

    def first_copies(self) -> "HostCopy":
        """Together, the hosts of a mesh have each part of a split tensor once."""
        first = {offsets: self.parts[offsets] for replica, offsets in self.by_device if replica == 0}
        return HostCopy(self.shape, self.dtype, first if self.is_split else self.parts, self.by_device)

    @classmethod
    def of_whole(cls, tensor: torch.Tensor) -> "HostCopy":
        return cls(tuple(tensor.shape), tensor.dtype, {(0,) * tensor.ndim: tensor})


def require_state(state: Any, source: str) -> State:
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for name in state):
        raise TypeError(
            f"{source} must give the state as a dict, such as {{'model': model, 'optimizer': optimizer}}, "
            f"not a {type(state).__name__}."
        )
    return dict(state)


class Contents:
    """`tensors` are the state's own, each once however many names it has. `values` are a copy of all the rest."""

    def __init__(self, state: State) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.values: dict[str, Any] = {}
        self._state = state
        self._names: dict[int, str] = {}
        for name, item in state.items():
            if isinstance(item, torch.Tensor):
                self._add(name, item)
            elif isinstance(item, torch.nn.Module):
                for part, tensor in (*item.named_parameters(), *item.named_buffers()):
                    self._add(f"{name}/{part}", tensor)
            else:
                self.values[name] = self._without_tensors(name, _exposed(item))

    def held_by_optimizer(self, name: str) -> bool:
        return any(isinstance(item, Optimizer) and name.startswith(f"{key}/") for key, item in self._state.items())

    def is_weight(self, name: str) -> bool:
        """What a model needs to predict: a module's tensors, and the state's own that are not counters."""
        item, tensor = self._state.get(name.partition("/")[0]), self.tensors[name]
        is_plain = not hasattr(item, "load_state_dict") and tensor.is_floating_point() and tensor.ndim > 0
        return isinstance(item, torch.nn.Module) or tensor.requires_grad or is_plain

    def arrays(self) -> list[StateArray]:
        """Those that lie on the devices."""
        follows = {
            id(value): self._names.get(id(parameter))
            for optimizer in optimizers(self._state)
            for parameter, own in optimizer.state.items()
            for value in pytree.tree_leaves(dict(own))
            if isinstance(value, torch.Tensor) and value.shape == parameter.shape
        }
        arrays = []
        for name, tensor in self.on_devices().items():
            role: Role = (
                "parameter" if isinstance(tensor, torch.nn.Parameter) or tensor.requires_grad else "other_state"
            )
            role = "optimizer" if self.held_by_optimizer(name) else role
            arrays.append(StateArray(name, tuple(tensor.shape), tensor.element_size(), role, follows.get(id(tensor))))
        return arrays

    def on_devices(self) -> dict[str, torch.Tensor]:
        """All but the optimizers' counters, which they read as Python numbers."""
        return {
            name: tensor
            for name, tensor in self.tensors.items()
            if tensor.ndim or tensor.device.type != "cpu" or not self.held_by_optimizer(name)
        }

    def set_values(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            item = self._state[name]
            whole = pytree.tree_map_only(TensorAt, lambda at: self.tensors[at.name], copy.deepcopy(value))
            if isinstance(item, Optimizer):  # Its load_state_dict would copy every tensor, and lose the sharding.
                for group, settings in zip(item.param_groups, whole["param_groups"], strict=True):
                    group.update(settings)
                for parameter, own in zip(_parameters(item), whole["state"], strict=True):
                    if own:
                        item.state[parameter] = own
            elif hasattr(item, "load_state_dict"):
                item.load_state_dict(whole)
            else:
                self._state[name] = whole

    def _add(self, name: str, tensor: torch.Tensor) -> TensorAt:
        name = self._names.setdefault(id(tensor), name)
        self.tensors[name] = tensor
        return TensorAt(name)

    def _without_tensors(self, name: str, tree: Any) -> Any:
        def replace(path: Any, leaf: Any) -> Any:
            place = "/".join([name, *(str(getattr(key, "key", getattr(key, "idx", key))) for key in path)])
            if isinstance(leaf, torch.nn.Module | Optimizer):
                raise TypeError(f"The state has a {type(leaf).__name__} at {place}. Give it a top-level key instead.")
            return self._add(place, leaf) if isinstance(leaf, torch.Tensor) else copy.deepcopy(leaf)

        return pytree.tree_map_with_path(replace, tree)


def _exposed(item: Any) -> Any:
    if isinstance(item, Optimizer):
        return {
            "state": [dict(item.state.get(parameter, {})) for parameter in _parameters(item)],
            "param_groups": [{key: group[key] for key in group if key != "params"} for group in item.param_groups],
        }
    return item.state_dict() if hasattr(item, "load_state_dict") else item


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def asked_specs(workload: Workload, state: State) -> dict[str, Any]:
    """What the workload's `partition_specs` gives, by path."""

    def by_path(specs: Any, path: str) -> Iterator[tuple[str, Any]]:
        if isinstance(specs, Mapping):
            for key, own in specs.items():
                yield from by_path(own, f"{path}/{key}")
        else:
            yield path, specs

    partition_specs = optional_method(workload, "partition_specs")
    return dict(by_path(partition_specs(state), "")) if partition_specs else {}


def optimizers(state: State) -> Iterator[Optimizer]:
    return (item for item in state.values() if isinstance(item, Optimizer))


def submodules(state: State) -> Iterator[torch.nn.Module]:
    return (part for item in state.values() if isinstance(item, torch.nn.Module) for part in item.modules())


def replace_data(tensor: torch.Tensor, data: torch.Tensor) -> None:
    """On any device. The tensor stays the same object, so tied weights stay tied and optimizers keep hold of it."""
    data.requires_grad_(tensor.is_leaf and tensor.requires_grad)
    torch._C._swap_tensor_impl(tensor, data)
    if hooks := tensor._backward_hooks:
        tensor._backward_hooks = hooks  # Registers them anew.


class _FirstValues(dict[str, Any]):
    """A dict that keeps the first value set for each key."""

    def __init__(self) -> None:
        self.first: dict[str, Any] = {}

    def __setitem__(self, key: str, value: Any) -> None:
        if key not in self.first:
            self.first[key] = pytree.tree_map_only(torch.Tensor, torch.clone, value)
        super().__setitem__(key, value)


def prime(optimizer: Optimizer) -> None:
    """Gives the optimizer the state that it would create in its first step, so that all steps are one program.

    It takes a step on stand-ins, and what it first stores for each is kept.
    """
    state, groups = optimizer.state, optimizer.param_groups
    waiting = [[own for own in group["params"] if own.requires_grad and not state.get(own)] for group in groups]
    stand_ins = {own: torch.zeros_like(own, requires_grad=True) for group in waiting for own in group}
    if not stand_ins:
        return
    for stand_in in stand_ins.values():
        stand_in.grad = torch.zeros_like(stand_in)
    recorded: defaultdict[torch.Tensor, Any] = defaultdict(_FirstValues)
    optimizer.state = recorded
    optimizer.param_groups = [
        group | {"params": [stand_ins[own] for own in owns]} for group, owns in zip(groups, waiting, strict=True)
    ]
    try:
        optimizer.step()
    finally:
        optimizer.state, optimizer.param_groups = state, groups
    for own, stand_in in stand_ins.items():
        if made := recorded[stand_in]:
            state[own] = dict(made) | made.first
