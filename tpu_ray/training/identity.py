"""Which run a checkpoint folder belongs to, and whether this one may continue it."""

from collections.abc import Iterator, Mapping
from typing import Any

from tpu_ray.errors import InputError
from tpu_ray.training.checkpoint_store import CheckpointStore

_MOST_DIFFERENCES = 8


def _flat(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def examine(location: str, settings: Mapping[str, Any], resume: bool, steps: int) -> dict[str, Any] | None:
    """The identity of the run to continue; None to start afresh. Changes nothing.

    `settings` is all that decides the weights.
    """
    store = CheckpointStore(location)
    earlier = store.identity()
    if earlier is None:
        return None
    saved = store.steps()
    if not resume:
        if saved:
            raise InputError(
                f"{location} holds another run's checkpoints, up to step {saved[0]}. "
                "Continue that run with resume=auto, or choose another checkpoint.dir."
            )
        return None
    then, now = dict(_flat(earlier["settings"])), dict(_flat(settings))
    differences = [
        f"{key} was {then.get(key, 'unset')!r}, and is now {now.get(key, 'unset')!r}"
        for key in sorted({*then, *now})
        if then.get(key) != now.get(key)
    ]
    if saved and saved[0] > steps:
        differences.append(f"train.steps is {steps}, and it has already reached step {saved[0]}")
    if differences and saved:
        listed = "".join(f"\n  {difference}" for difference in differences[:_MOST_DIFFERENCES])
        raise InputError(
            f"This can't continue the run in {location}:{listed}\nUndo that, or start a new run elsewhere."
        )
    return None if differences else earlier


def adopt(location: str, identity: dict[str, Any], resume: bool, steps: int) -> dict[str, Any]:
    """Continues the folder's run, or claims the folder for a new one. Returns the identity that holds."""
    if earlier := examine(location, identity["settings"], resume, steps):
        return earlier
    CheckpointStore(location).claim(identity, replace=True)
    return identity
