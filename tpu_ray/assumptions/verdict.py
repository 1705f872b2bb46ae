"""How a judgement ends: it returns what it saw, or raises."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from tpu_ray.assumptions.seen import Seen, Trial
from tpu_ray.core.errors import Diagnosis
from tpu_ray.core.text import name_hosts

T = TypeVar("T")


class DoesNotHold(Exception):
    """With what was seen."""


class NotChecked(Exception):
    """With the reason."""


@dataclass(frozen=True)
class Verdict:
    """Whether one assumption holds on this slice."""

    assumption: str
    result: Literal["holds", "does not hold", "not checked"]
    detail: str


def judge(judgement: Callable[[Seen], str], seen: Seen) -> Verdict:
    try:
        return Verdict(judgement.__name__, "holds", judgement(seen))
    except DoesNotHold as fault:
        return Verdict(judgement.__name__, "does not hold", str(fault))
    except NotChecked as reason:
        return Verdict(judgement.__name__, "not checked", str(reason))


def result_of(trial: Trial[T], *, its_own: bool = True) -> T:
    """A trial that failed counts against one assumption, and leaves open the others that need it."""
    if isinstance(trial, Diagnosis) and its_own:
        raise DoesNotHold(trial.headline)
    if trial is None or isinstance(trial, Diagnosis):
        raise NotChecked("an earlier step failed")
    return trial


def on_every_host(values: Sequence[T], holds: Callable[[int, T], object], show: Callable[[T], str]) -> str:
    """Gives host 0's value as shown."""
    if odd := [rank for rank, value in enumerate(values) if not holds(rank, value)]:
        raise DoesNotHold(f"{name_hosts(odd)}: {show(values[odd[0]])}")
    return show(values[0])


def not_checked_if(condition: object, reason: str) -> None:
    if condition:
        raise NotChecked(reason)


def needs_libtpu(seen: Seen) -> None:
    not_checked_if(seen.emulated, "emulated: there is no libtpu")


def needs_jax(seen: Seen) -> None:
    not_checked_if(seen.framework != "jax", "another framework: use a JAX workload")
