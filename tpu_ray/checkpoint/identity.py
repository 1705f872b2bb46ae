"""Which run a checkpoint folder belongs to, and whether this one may continue it."""

import hashlib
import json
import shlex
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from tpu_ray.checkpoint.store import CheckpointStore
from tpu_ray.core.errors import InputError
from tpu_ray.core.redaction import is_credential_name, redact_tree

CORPUS_SETTING = "the corpus's hash"

_MAX_DIFFERENCES = 8

Changes = dict[str, tuple[Any, Any]]
"""What each setting was, and is now."""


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
    may_change: Collection[str] = ()
    """Keys, or whole sections."""

    def allows(self, setting: str) -> bool:
        return any(f"{_key_of(setting)}.".startswith(f"{allowed}.") for allowed in self.may_change)


def _key_of(setting: str) -> str:
    return "data.path" if setting == CORPUS_SETTING else setting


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


def changes_since(location: str, steps: list[int], now: Mapping[str, Any]) -> Changes:
    """Against the settings of the first of these checkpoints that can be read, or else those that the run began with.

    So a change takes hold with the first save after it, and one that fails to train leaves the run as it was.
    """
    store = CheckpointStore(location)
    record = next(filter(None, map(store.record, steps)), {})
    then = record.get("settings") or (store.identity() or {}).get("settings", now)
    return {
        key: (then.get(key, "unset"), now.get(key, "unset"))
        for key in sorted({*then, *now})
        if _fingerprint(then.get(key)) != _fingerprint(now.get(key))
    }


def describe_changes(changes: Changes) -> list[str]:
    return [f"{key} was {was!r}, and is now {now!r}" for key, (was, now) in changes.items()]


def changes_workload(changes: Changes) -> bool:
    return any(key != CORPUS_SETTING and not key.startswith("train.") for key in changes)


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
    changes = changes_since(location, saved, claim.settings)
    refused = {key: change for key, change in changes.items() if not claim.allows(key)}
    differences = describe_changes(refused)
    if saved and saved[0] > claim.steps:
        differences.append(f"train.steps is {claim.steps}, and it has already reached step {saved[0]}")
    if differences and (saved or claim.resume == "this run"):
        listed = "".join(f"\n  {difference}" for difference in differences[:_MAX_DIFFERENCES])
        override = shlex.quote(f"resume_allow=[{','.join(map(_key_of, changes))}]")
        allow = f" To change a setting on purpose, add: {override}" if refused else ""
        raise InputError(
            f"This can't continue the run in {location}:{listed}\nUndo that, or start a new run elsewhere.{allow}"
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
