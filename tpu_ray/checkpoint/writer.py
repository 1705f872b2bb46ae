"""What the driver has hosts do in the checkpoint folder. It is apart from the driver's side, which imports Ray."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from tpu_ray.checkpoint.store import CheckpointStore, DamagedCheckpoint
from tpu_ray.core.errors import Cause, Diagnosis, GangError, InputError
from tpu_ray.diagnosis.storage import diagnose_storage
from tpu_ray.runtime.context import this_runtime


def if_lead(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args) if this_runtime().config.rank == 0 else None
    except (InputError, DamagedCheckpoint) as refusal:
        return refusal
    except Exception as error:  # The errors of gcsfs share no base class.
        raise unreadable(f"{type(error).__name__}: {error}") from error


def unreadable(problem: str) -> GangError:
    """Storage that is out of reach for a moment is worth another try."""
    summary = "the checkpoints could not be read"
    fix = "Check that every host can reach checkpoint.dir, and resume the run."
    found = diagnose_storage(problem, summary) or Diagnosis(Cause.STORAGE_ERROR, summary, fix)
    return GangError(replace(found, evidence=problem))


def discard(location: str, unfinished: int, writer: str) -> None:
    store = CheckpointStore(location)
    store.require_writer(writer)  # A later launch may be saving the same step.
    store.discard(unfinished)


def steps(location: str) -> list[int]:
    return CheckpointStore(location).steps()


def read(location: str, step: int) -> tuple[dict[str, Any], str]:
    store = CheckpointStore(location)
    return store.read(step), store.state_location(step)


def history(location: str, up_to: int) -> list[dict[str, Any]]:
    return CheckpointStore(location).history(up_to)


def leave_mark(location: str, token: str, rank: int) -> str | None:
    try:
        CheckpointStore(location).leave_mark(token, rank)
    except Exception as error:  # The errors of gcsfs share no base class.
        return f"{type(error).__name__}: {error}"
    return None


def sees_mark(location: str, token: str, rank: int, of: int) -> bool | str:
    """Text is an error that says nothing about whether the folder is shared."""
    try:
        return CheckpointStore(location).has_mark(token, of)
    except Exception as error:  # The errors of gcsfs share no base class.
        problem = f"{type(error).__name__}: {error}"
        return problem if diagnose_storage(problem, "") else False


def clear_mark(location: str, token: str, rank: int, unmarked: list[int]) -> None:
    if rank not in unmarked:
        with suppress(Exception):  # An empty file left behind must not hide the check's result.
            CheckpointStore(location).clear_mark(token, rank)
