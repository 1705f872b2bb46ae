"""Reads the collectives out of a compiled program's text, with every turn of its loops."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np

_KINDS = "all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute"
_COLLECTIVE = re.compile(rf" = (.*?) ({_KINDS})(?:-start)?\(")
_IOTA = r"\[([\d,]+)\](?:T\(([\d,]+)\))?"
_CALLED = re.compile(r"(?:body|calls|to_apply|\w+_computation)=(%[\w.-]+)|branch_computations=\{(.*?)\}")


@dataclass(frozen=True)
class Collective:
    """One array's exchange within each group of devices."""

    kind: str
    shape: tuple[int, ...]
    """Of the result on one device."""
    groups: tuple[tuple[int, ...], ...]
    times: int
    """How often a step runs it."""

    @property
    def elements(self) -> int:
        """Of the whole array, however it is split before or after."""
        return self.times * prod(self.shape) * (len(self.groups[0]) if self.kind == "reduce-scatter" else 1)

    def crosses(self, devices_per_slice: int) -> bool:
        return any(len({device // devices_per_slice for device in group}) > 1 for group in self.groups)


def collectives(text: str) -> list[Collective]:
    bodies = dict(re.findall(r"^(?:ENTRY )?(%[\w.-]+) [^\n]*\{\n(.*?)^\}", text, re.MULTILINE | re.DOTALL))

    def within(name: str, times: int) -> Iterator[Collective]:
        for line in bodies[name].splitlines():
            if found := _COLLECTIVE.search(line):
                for sizes in re.findall(r"\w\[([\d,]*)\]", found[1]):
                    yield Collective(found[2], _numbers(sizes), _groups(line), times)
            for one, several in _CALLED.findall(line):
                for called in (one or several).split(", "):
                    inner = list(within(called, times))
                    turns = _turns(line) if inner and " while(" in line else 1
                    yield from (Collective(own.kind, own.shape, own.groups, own.times * turns) for own in inner)

    return list(within(re.findall(r"^ENTRY (%[\w.-]+)", text, re.MULTILINE)[0], 1))


def _numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def _turns(line: str) -> int:
    return int(re.findall(r'"known_trip_count":\{"n":"(\d+)"', line)[0])


def _groups(line: str) -> tuple[tuple[int, ...], ...]:
    if listed := re.search(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})\}", line):
        return tuple(map(_numbers, listed[1].split("},")))
    if counted := re.search(rf"replica_groups=\[([\d,]+)\]<={_IOTA}", line):
        return tuple(map(tuple, _iota(counted[2], counted[3]).reshape(_numbers(counted[1])).tolist()))
    if mesh := re.search(rf"replica_groups=mesh\[([^\]]*)\](?:, device_ids=\({_IOTA}\))? \{{([^}}(]*)\}}", line):
        sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=(\d+)", mesh[1])}
        inner = re.findall(r"'(\w+)'", mesh[4])
        order = [list(sizes).index(name) for name in [*(own for own in sizes if own not in inner), *inner]]
        devices = _iota(mesh[2] or str(prod(sizes.values())), mesh[3]).reshape(*sizes.values()).transpose(order)
        return tuple(map(tuple, devices.reshape(-1, prod(sizes[name] for name in inner)).tolist()))
    raise ValueError(f"Unknown form of device groups: {line}")


def _iota(grid: str, order: str | None) -> np.ndarray:
    """XLA's short form of a list of devices: counted into a grid, which is then transposed."""
    return np.arange(prod(_numbers(grid))).reshape(_numbers(grid)).transpose(_numbers(order) if order else None)
