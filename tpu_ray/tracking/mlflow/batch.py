"""Turns events into what MLflow stores."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Any, NamedTuple

from tpu_ray.tracking.run_folder import MLFLOW_STATUS

_NOT_IN_A_NAME = re.compile(r"[^/\w.\- :]")
_MAX_VALUE = 6000  # MLflow's limit for a param
_MAX_INTEGER = 2**63 - 1


class Point(NamedTuple):
    """One value of one metric."""

    key: str
    value: float
    timestamp: int
    step: int


@dataclass
class Batch:
    """Some events, as the params, tags and points of one write."""

    names: dict[str, str] = field(default_factory=dict)  # MLflow's name for each of ours, kept for the whole run
    renamed: list[str] = field(default_factory=list)  # those that just got a number, as their plain name was taken
    superseded: tuple[int, int] | None = None  # a step, and when the steps after it began again with other settings
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    points: dict[tuple[str, int], Point] = field(default_factory=dict)
    artifacts: list[str] = field(default_factory=list)
    model: dict[str, Any] | None = None
    status: str | None = None
    last_event_ms: int = 0
    unusable: set[str] = field(default_factory=set)  # metrics whose value or step is no number

    def add(self, event: Mapping[str, Any]) -> None:
        time_ms = _whole(event.get("time"), scale=1000) or self.last_event_ms
        self.last_event_ms = max(self.last_event_ms, time_ms)
        self.params.update((name, _text(value)) for name, value in self._named(event.get("params")))
        self.tags.update((name, _text(value)) for name, value in self._named(event.get("tags")))
        step = _whole(event.get("step") or 0)
        for name, value in self._named(event.get("metrics")):
            number = _number(value)
            if number is not None and step is not None:
                self.points.setdefault((name, step), Point(name, number, max(time_ms, 0), step))
            elif value is not None:
                self.unusable.add(name)
        if isinstance(names := event.get("artifacts"), list):
            self.artifacts.extend(map(str, names))
        if event["event"] == "model_stored":
            self.model = {key: event[key] for key in ("name", "step", "digest", "location") if key in event}
        if event["event"] == "settings_changed":
            self.superseded = step or 0, time_ms
            self.points = {key: point for key, point in self.points.items() if point.step <= self.superseded[0]}
        if event["event"] == "run_ended":
            self.status = MLFLOW_STATUS.get(str(event.get("status")), "FAILED")

    def _named(self, tree: Any) -> list[tuple[str, Any]]:
        """MLflow takes few characters in a name, so `top@1` and `top#1` would both be `top_1`."""
        values = list(_flatten(tree))
        if new := [name for name, _ in values if name not in self.names]:
            taken = set(self.names.values())
            for name in sorted(new, key=lambda name: bool(_NOT_IN_A_NAME.search(name))):
                plain = _NOT_IN_A_NAME.sub("_", name)
                candidates = chain([plain], (f"{plain}_{number}" for number in count(2)))
                self.names[name] = next(candidate for candidate in candidates if candidate not in taken)
                taken.add(self.names[name])
                self.renamed += [name] * (self.names[name] != plain)
        return [(self.names[name], value) for name, value in values]


class StepSet:
    """A bit a step, so that a run of millions of steps stays small."""

    def __init__(self) -> None:
        self._pages: dict[int, int] = {}

    def add(self, step: int) -> None:
        page, bit = divmod(step, 4096)
        self._pages[page] = self._pages.get(page, 0) | 1 << bit

    def __contains__(self, step: int) -> bool:
        page, bit = divmod(step, 4096)
        return bool(self._pages.get(page, 0) >> bit & 1)


def _flatten(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items() if isinstance(tree, Mapping) else ():
        name = prefix + key
        if isinstance(value, Mapping) and value:
            yield from _flatten(value, f"{name}.")
        else:
            yield name, value


def _text(value: Any) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.replace("\0", "").encode(errors="replace").decode()[:_MAX_VALUE]


def _number(value: Any) -> float | None:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return None


def _whole(value: Any, scale: int = 1) -> int | None:
    number = _number(value)
    return int(number * scale) if number is not None and abs(number * scale) < _MAX_INTEGER else None
