"""Makes a restored state follow changed settings. A checkpoint holds the learning rate, and would undo the change."""

import warnings
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from tpu_ray.frameworks.checkpointer import is_hyperparameter
from tpu_ray.frameworks.torch_xla.state import Contents, State

# By name, since some optimizers keep running totals in their groups too.
_OF_A_GROUP = (
    *("lr", "initial_lr", "max_lr", "min_lr", "weight_decay", "betas", "eps", "alpha"),
    *("momentum", "base_momentum", "max_momentum", "dampening", "nesterov"),
)


def reset_hyperparameters(state: State, initial: Mapping[str, Any]) -> None:
    """`initial` has the plain values of the state that `init` made. Schedulers run forward from there."""
    contents = Contents(state)
    values, steps = {}, {}
    for name, restored in contents.values.items():
        item = state[name]
        if isinstance(item, Optimizer):
            groups = [{key: own[key] for key in _OF_A_GROUP if key in own} for own in initial[name]["param_groups"]]
            values[name] = restored | {"param_groups": groups}
        elif isinstance(item, LRScheduler) and not isinstance(item, ReduceLROnPlateau):
            values[name], steps[name] = initial[name], _epoch(restored) - _epoch(initial[name])
        elif is_hyperparameter(name):
            values[name] = initial[name]
    contents.set_values(values)
    with warnings.catch_warnings(action="ignore"):  # About a scheduler that steps before its optimizer.
        for step in range(max(steps.values(), default=0)):
            for name, count in steps.items():
                if step < count:
                    state[name].step()


def _epoch(scheduler: Mapping[str, Any]) -> int:
    return int(scheduler["last_epoch"]) if "last_epoch" in scheduler else _epoch(scheduler["_schedulers"][0])
