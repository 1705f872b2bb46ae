"""Takes measurements in turn, and prints them."""

from collections.abc import Callable, Mapping
from statistics import median

Samples = dict[str, list[float]]


def in_turn(contenders: Mapping[str, Callable[[], float]], rounds: int) -> Samples:
    """Each round reverses the order, so that a machine that drifts favours nobody."""
    samples: Samples = {name: [] for name in contenders}
    for turn in range(rounds):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            samples[name].append(contenders[name]())
    return samples


def show(title: str, samples: Samples) -> None:
    print(f"\n{title}")
    for name, values in samples.items():
        print(
            f"  {name:<24} median {median(values):8.4g}   from {min(values):.4g} to {max(values):.4g}, n={len(values)}"
        )


def compare(title: str, samples: Samples, *, at_least: float | None = None, at_most: float | None = None) -> bool:
    """The first contender against the last. False if it misses its target."""
    show(title, samples)
    first, *_, last = samples.values()
    return judge("ratio", median(first) / median(last), at_least=at_least, at_most=at_most)


def judge(what: str, value: float, *, at_least: float | None = None, at_most: float | None = None) -> bool:
    met = (at_least is None or value >= at_least) and (at_most is None or value <= at_most)
    target = f"at least {at_least:.3g}" if at_least is not None else at_most is not None and f"at most {at_most:.3g}"
    print(f"  {what} {value:.3f}" + (f"; the target is {target}: {'met' if met else 'MISSED'}" if target else ""))
    return met
