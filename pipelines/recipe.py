"""How to build the configured workload. The driver only carries this: importing a workload may start a backend."""

import importlib.util
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from tpu_ray import Workload
from tpu_ray.core import InputError
from tpu_ray.core.transfer import folder_on_this_host

BUILT_IN = "pipelines.workloads."
_RESERVED = ("_target_", "_framework_", "_corpus_", "_pretrained_", "_check_", "_train_")


def _has_targets(value: Any) -> bool:
    if isinstance(value, Mapping):
        return "_target_" in value or _has_targets(list(value.values()))
    return isinstance(value, list) and any(map(_has_targets, value))


def require_module(dotted: str, what: str) -> None:
    """Imports nothing."""
    top = dotted.partition(".")[0]
    if "." not in dotted or not top.isidentifier() or importlib.util.find_spec(top) is None:
        raise InputError(
            f"{what} is {dotted!r}, but there is no module {top!r}. "
            "Write it as module.Name, with module.py in the current folder or in --config-dir."
        )


@dataclass(frozen=True)
class Recipe:
    """Builds the workload when it is called, on a host."""

    target: str
    arguments: dict[str, Any]
    framework: str = "jax"
    corpus: dict[str, Any] | None = None
    """Set if the workload takes data.path, prepared, as its `corpus` argument."""
    pretrained: str | None = None
    """The argument, if any, that names a Hugging Face model. The workload gets a folder that holds it instead."""
    given: dict[str, Any] = field(default_factory=dict)
    """Arguments that are objects, not config."""

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> "Recipe":
        if not isinstance(config.get("_target_"), str):
            raise InputError("The workload's config needs `_target_`: the dotted path of its class.")
        require_module(config["_target_"], "workload._target_")
        arguments = {key: value for key, value in config.items() if key not in _RESERVED}
        if check := config.get("_check_"):
            try:
                resolve_name(check)(**arguments)
            except TypeError as error:
                raise InputError(f"The workload's arguments are wrong: {error}") from None
        if (pretrained := config.get("_pretrained_")) and pretrained not in list(arguments):
            raise InputError(f"workload._pretrained_ must name one of the workload's arguments, not {pretrained!r}.")
        framework = config.get("_framework_", "jax")
        return cls(config["_target_"], arguments, framework, config.get("_corpus_"), pretrained)

    @property
    def folder(self) -> Path:
        """Where the workload's code is on the driver. For one that comes with tpu_ray, it is the current folder."""
        found = None if self.target.startswith(BUILT_IN) else importlib.util.find_spec(self.target.partition(".")[0])
        places = found and (found.submodule_search_locations or [os.path.dirname(found.origin or "")])
        return Path(next(iter(places or []), ""))

    def __call__(self) -> Workload:
        arguments = self.arguments
        if _has_targets(arguments):
            from hydra.utils import instantiate

            arguments = instantiate(arguments, _convert_="all")
        if self.pretrained:
            arguments = {**arguments, self.pretrained: folder_on_this_host(arguments[self.pretrained])}
        module, _, name = self.target.rpartition(".")
        workload: Workload = resolve_name(f"{module}:{name}")(**arguments, **self.given)
        return workload
