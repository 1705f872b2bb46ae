"""Gives each array of a state its spec, from what the workload asks for and the defaults. It needs no framework."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, Literal

from tpu_ray.core.errors import InputError
from tpu_ray.core.settings import setting
from tpu_ray.slices.layout import Layout, PlacedArray, Spec

Role = Literal["parameter", "optimizer", "other_state"]

_WHAT_A_SPEC_IS = "A spec is a PartitionSpec or a tuple, with an axis, a tuple of axes or None for each dimension."


@dataclass(frozen=True, eq=False)
class StateArray:
    """What a framework knows of one array before it is placed."""

    name: str
    shape: tuple[int, ...]
    itemsize: int
    role: Role
    follows: str | None = None
    """The parameter that this part of the optimizer's state mirrors."""
    declared: Any = None
    """A spec that the model's own metadata gives it."""


@dataclass(frozen=True)
class PathSpecs:
    """What `specs_by_path` gives."""

    rules: tuple[tuple[re.Pattern[str], Any], ...]
    optional: frozenset[str]

    def for_mesh(self, layout: Layout) -> list[tuple[re.Pattern[str], Any]]:
        missing = self.optional - layout.axes.keys()
        return [rule for rule in self.rules if missing.isdisjoint(axis for axes in _entries(rule[1]) for axis in axes)]


def specs_by_path(rules: Mapping[str, Any] | Iterable[tuple[str, Any]], *, optional: Collection[str] = ()) -> PathSpecs:
    """For `partition_specs` to return: an array gets the spec of the first regular expression found in its path.

    Optimizer state follows its parameter. A rule is left out if it names an `optional` axis that the mesh lacks.
    """
    compiled = []
    for pattern, spec in rules.items() if isinstance(rules, Mapping) else rules:
        if not is_spec(spec):
            raise InputError(f"The spec for {pattern!r} is {spec!r}. {_WHAT_A_SPEC_IS}")
        try:
            compiled.append((re.compile(pattern), spec))
        except re.error as error:
            raise InputError(f"The pattern {pattern!r} is not a regular expression: {error}.") from None
    return PathSpecs(tuple(compiled), frozenset([optional] if isinstance(optional, str) else optional))


def is_spec(value: object) -> bool:
    def is_entry(entry: object) -> bool:
        axes = entry if type(entry) is tuple else [entry]
        return entry is None or all(isinstance(axis, str) for axis in axes)

    is_sequence = type(value) is tuple or type(value).__name__ in ("PartitionSpec", "P")
    return is_sequence and all(map(is_entry, value))  # type: ignore[call-overload]


def place_arrays(
    arrays: Sequence[StateArray], asked: Mapping[str, Any], layout: Layout, *, complete: bool = True
) -> list[PlacedArray]:
    """`asked` has specs by the path of an array or a subtree. Unless `complete`, more arrays are yet to be made."""
    by_path = {path_parts(path): spec for path, spec in asked.items() if spec is not None}
    placed: dict[StateArray, PlacedArray] = {}
    specs: dict[str | None, Spec] = {}
    for array in sorted(arrays, key=lambda array: array.follows is not None):
        if (wanted := _asked_for(array, by_path, layout)) is not None:
            spec = checked_spec(array, wanted, layout)
        elif array.follows in specs:
            spec = specs[array.follows]
        elif array.declared is not None and layout.is_chosen:
            spec = checked_spec(array, array.declared, layout)
        else:
            spec = layout.default_spec(array.shape)
        num_bytes = prod(array.shape) * array.itemsize
        share = num_bytes // prod(map(layout.parts, spec))
        placed[array], specs[array.name] = PlacedArray(array.name, array.shape, spec, num_bytes, share), spec
    if complete:
        _require_all_used(arrays, by_path, layout)
    return [placed[array] for array in arrays]


def path_parts(name: str) -> tuple[str, ...]:
    """JAX's paths have '/', and PyTorch's '.'."""
    return tuple(filter(None, re.split(r"[/.]", name)))


def checked_spec(array: StateArray, wanted: Any, layout: Layout) -> Spec:
    def refuse(problem: str) -> InputError:
        return InputError(f"{array.name}, of shape {list(array.shape)}, can't have the spec {wanted!r}: {problem}")

    if not is_spec(wanted):
        raise refuse(f"that is no spec. {_WHAT_A_SPEC_IS}")
    entries = _entries(wanted)
    if any(entries[len(array.shape) :]):
        raise refuse(f"it has no dimension {len(entries) - 1} for the axis {[*filter(None, entries)][-1][0]} to split.")
    spec = (*entries, *[()] * len(array.shape))[: len(array.shape)]
    used = [axis for axes in spec for axis in axes]
    for axis in used:
        if axis not in layout.axes:
            raise refuse(f"the mesh, {layout}, has no axis {axis}. Add it to {setting('mesh')}, if only with size 1.")
        if used.count(axis) > 1:
            raise refuse(f"the axis {axis} can split only one dimension.")
    for at, (length, axes) in enumerate(zip(array.shape, spec, strict=True)):
        if length % (parts := layout.parts(axes)):
            raise refuse(f"dimension {at} has length {length}, which {' x '.join(axes)}={parts} does not divide.")
    return spec


def _entries(spec: Iterable[Any]) -> Spec:
    return tuple((entry,) if isinstance(entry, str) else tuple(entry or ()) for entry in spec)


def _asked_for(array: StateArray, by_path: Mapping[tuple[str, ...], Any], layout: Layout) -> Any:
    path = path_parts(array.name)
    for length in range(len(path), -1, -1):
        found = by_path.get(path[:length])
        if isinstance(found, PathSpecs):
            rules = found.for_mesh(layout) if array.role != "optimizer" else []
            found = next((spec for pattern, spec in rules if pattern.search(array.name)), None)
        elif found is not None and length < len(path) and not array.shape:
            return ()  # A subtree's spec is not meant for the counters in it.
        if found is not None:
            return found
    return None


def _require_all_used(arrays: Sequence[StateArray], by_path: Mapping[tuple[str, ...], Any], layout: Layout) -> None:
    """A misspelt path would otherwise leave its arrays to the default, unnoticed."""
    names = [array.name for array in arrays if array.role != "optimizer"]
    known = f"Its arrays are called {', '.join(names[:3])}{' and so on' * (len(names) > 3)}."
    paths = {path[:length] for array in arrays for path in [path_parts(array.name)] for length in range(len(path) + 1)}
    for path, spec in by_path.items():
        if path not in paths and spec != ():
            raise InputError(f"partition_specs names {'/'.join(path)}, which the state does not have. {known}")
        for pattern, _ in spec.for_mesh(layout) if isinstance(spec, PathSpecs) else ():
            if not any(map(pattern.search, names)):
                raise InputError(f"The pattern {pattern.pattern!r} matches no weight of the state. {known}")
