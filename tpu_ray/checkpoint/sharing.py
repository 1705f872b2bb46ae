"""Proves that all hosts see one folder."""

import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tpu_ray.checkpoint import writer
from tpu_ray.checkpoint.store import CheckpointStore
from tpu_ray.core.errors import Cause, Diagnosis, GangError
from tpu_ray.core.files import is_remote
from tpu_ray.core.settings import setting
from tpu_ray.core.text import name_hosts
from tpu_ray.diagnosis.storage import diagnose_storage
from tpu_ray.gang.actors import probe
from tpu_ray.gang.calls import per_host
from tpu_ray.gang.controller import GangController


def _on_hosts(gang: GangController, function: Callable[..., Any], location: str, token: str, *args: Any) -> list[Any]:
    # A bucket needs the runtime's packages and credentials. A folder needs no runtime.
    if is_remote(location):
        return gang.run(function, location, token, per_host(range(gang.num_hosts)), *args)
    return gang.hosts.ask_all(lambda rank, actor: probe(actor, function, location, token, rank, *args))


def hosts_see_drivers_folder(gang: GangController, location: str) -> bool:
    """Writes nothing on the hosts."""
    store, token = CheckpointStore(location), uuid.uuid4().hex
    store.leave_mark(token, 0)
    try:
        return all(sees is True for sees in _on_hosts(gang, writer.sees_mark, location, token, 0))
    finally:
        store.clear_mark(token, 0)


def prove_shared(gang: GangController, location: str) -> None:
    if "storage" in gang.spec.skip_checks:
        return
    token = uuid.uuid4().hex
    fix = (
        f"Set {setting('checkpoint_dir')} to a gs:// URL, or to a folder that every host mounts at the same path "
        "and may write to."
    )

    def on_hosts(function: Callable[..., Any], *args: Any) -> list[Any]:
        return _on_hosts(gang, function, location, token, *args)

    unwritten = _errors(on_hosts(writer.leave_mark))
    seen = [] if unwritten else on_hosts(writer.sees_mark, 0)
    apart = [rank for rank, sees in enumerate(seen) if not sees]
    # If all the others share a folder, the odd one out is host 0.
    if len(seen) - 1 == len(apart) > 1 and on_hosts(writer.sees_mark, apart[0]).count(True) == len(apart):
        apart = [0]
    on_hosts(writer.clear_mark, list(unwritten))
    if errors := unwritten or _errors(seen):
        summary, evidence = f"{location} can't be {'written' if unwritten else 'read'}", errors[min(errors)]
        found = diagnose_storage(evidence, summary) or Diagnosis(Cause.STORAGE_NOT_SHARED, summary, fix)
        raise GangError(replace(found, hosts=list(errors), evidence=evidence, check="storage"))
    if apart:
        summary = f"{location} is not the same folder on every host"
        evidence = f"A file written there on one host is not seen on {name_hosts(apart)}."
        raise GangError(Diagnosis(Cause.STORAGE_NOT_SHARED, summary, fix, apart, evidence, check="storage"))


def _errors(answers: list[Any]) -> dict[int, str]:
    return {rank: answer for rank, answer in enumerate(answers) if isinstance(answer, str)}
