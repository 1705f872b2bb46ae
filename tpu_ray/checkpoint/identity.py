"""Which run a checkpoint folder belongs to, and whether this one may continue it."""

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tpu_ray.checkpoint.store import CheckpointStore
from tpu_ray.core.errors import InputError
from tpu_ray.core.redaction import is_credential_name, redact_tree
from tpu_ray.core.settings import setting

_MAX_DIFFERENCES = 8
# The stored format has the settings of the step loop under this name.
_LOOP = "train"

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
    data_settings: Mapping[str, str] = field(default_factory=dict)
    """Those that describe the data and not the workload, each with the key that stands for it in `may_change`."""

    def key_of(self, name: str) -> str:
        return self.data_settings.get(name, name)

    def allows(self, name: str) -> bool:
        return any(f"{self.key_of(name)}.".startswith(f"{allowed}.") for allowed in self.may_change)

    def changes_workload(self, changes: Changes) -> bool:
        return any(name not in self.data_settings and not name.startswith(f"{_LOOP}.") for name in changes)


def _fingerprint(value: Any) -> str:
    if isinstance(value, str) and value.startswith("sha256:"):
        return value
    return "sha256:" + hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def loop_settings(seed: int, batch_size: int) -> dict[str, Any]:
    return {_LOOP: {"seed": seed, "batch_size": batch_size}}


def storable(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A credential may change between launches. Any other value with a secret in it is kept as its hash."""
    return {
        key: value if redact_tree(value) == value else _fingerprint(value)
        for key, value in _flat(settings)
        if not is_credential_name(key.rpartition(".")[2])
    }


def saved_settings(location: str, steps: list[int] | None = None) -> dict[str, Any]:
    """Those of the first of these checkpoints that can be read, or else those that the run began with."""
    store = CheckpointStore(location)
    if (identity := store.identity()) is None:
        return {}
    record = next(filter(None, map(store.record, store.steps() if steps is None else steps)), {})
    return dict(record.get("settings") or identity.get("settings", {}))


def changes_since(location: str, steps: list[int], now: Mapping[str, Any]) -> Changes:
    """A change takes hold with the first save after it, and one that fails to train leaves the run as it was."""
    then = saved_settings(location, steps) or now
    return {
        key: (then.get(key, "unset"), now.get(key, "unset"))
        for key in sorted({*then, *now})
        if _fingerprint(then.get(key)) != _fingerprint(now.get(key))
    }


def describe_changes(changes: Changes) -> list[str]:
    return [f"{key} was {was!r}, and is now {now!r}" for key, (was, now) in changes.items()]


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
                f"Continue that run with {setting('resume=True')}, or choose another {setting('checkpoint_dir')}."
            )
        return None
    if claim.resume == "this run" and earlier["run_key"] != claim.run_key:
        raise InputError(f"{location} belongs to another run than the one that is to be resumed.")
    changes = changes_since(location, saved, claim.settings)
    refused = {key: change for key, change in changes.items() if not claim.allows(key)}
    differences = describe_changes(refused)
    if saved and saved[0] > claim.steps:
        differences.append(f"{setting('steps')} is {claim.steps}, and it has already reached step {saved[0]}")
    if differences and (saved or claim.resume == "this run"):
        listed = "".join(f"\n  {difference}" for difference in differences[:_MAX_DIFFERENCES])
        keys = [claim.key_of(name) for name in changes]
        override = setting("resume_allow={keys}").format(keys=keys, bare_keys=",".join(keys))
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
            moved = f"If they have moved, give {setting('checkpoint_dir')}."
            raise InputError(f"The run's checkpoints are not in {location}. {moved}")
        store.claim({"run_key": claim.run_key, "settings": dict(claim.settings)}, replace=True)
    store.become_writer(writer)
    return str(earlier["run_key"]) if earlier else claim.run_key
