"""Which run a checkpoint folder belongs to, and whether this one may continue it."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tpu_ray.errors import InputError
from tpu_ray.redaction import is_credential_name, redact_tree
from tpu_ray.training.checkpoint_store import CheckpointStore

_MOST_DIFFERENCES = 8


def _flat(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


@dataclass(frozen=True)
class Claim:
    """What a launch wants of a checkpoint folder."""

    run_key: str
    settings: Mapping[str, Any]
    """All that decides the weights, from `storable`."""
    steps: int
    resume: Literal["never", "if possible", "this run"]


def _fingerprint(value: Any) -> str:
    if isinstance(value, str) and value.startswith("sha256:"):
        return value
    return "sha256:" + hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def storable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A credential may change between launches. Any other value with a secret in it is kept as its hash."""
    return {
        key: value if redact_tree(value) == value else _fingerprint(value)
        for key, value in _flat(settings)
        if not is_credential_name(key.rpartition(".")[2])
    }


def examine(location: str, claim: Claim) -> dict[str, Any] | None:
    """The identity of the run to continue; None to start afresh. Changes nothing."""
    store = CheckpointStore(location)
    earlier = store.identity()
    if earlier is None:
        return None
    saved = store.steps()
    if claim.resume == "never":
        if saved:
            raise InputError(
                f"{location} holds another run's checkpoints, up to step {saved[0]}. "
                "Continue that run with resume=auto, or choose another checkpoint.dir."
            )
        return None
    if claim.resume == "this run" and earlier["run_key"] != claim.run_key:
        raise InputError(f"{location} belongs to another run than the one that is to be resumed.")
    then, now, steps = earlier["settings"], claim.settings, claim.steps
    differences = [
        f"{key} was {then.get(key, 'unset')!r}, and is now {now.get(key, 'unset')!r}"
        for key in sorted({*then, *now})
        if _fingerprint(then.get(key)) != _fingerprint(now.get(key))
    ]
    if saved and saved[0] > steps:
        differences.append(f"train.steps is {steps}, and it has already reached step {saved[0]}")
    if differences and (saved or claim.resume == "this run"):
        listed = "".join(f"\n  {difference}" for difference in differences[:_MOST_DIFFERENCES])
        raise InputError(
            f"This can't continue the run in {location}:{listed}\nUndo that, or start a new run elsewhere."
        )
    return None if differences else earlier


def adopt(location: str, claim: Claim, writer: str) -> str:
    """Continues the folder's run, or takes the folder for a new one. Returns the key of the run that it now holds."""
    store, earlier = CheckpointStore(location), examine(location, claim)
    if earlier is None:
        if claim.resume == "this run":
            raise InputError(f"The run's checkpoints are not in {location}. If they have moved, give checkpoint.dir.")
        store.claim({"run_key": claim.run_key, "settings": dict(claim.settings)}, replace=True)
    store.become_writer(writer)
    return str(earlier["run_key"]) if earlier else claim.run_key
