"""What the driver has hosts do in the checkpoint folder. It is apart from the driver's side, which imports Ray."""

from collections.abc import Callable
from typing import Any

from tpu_ray.diagnosis.finding import Cause, Diagnosis, GangError
from tpu_ray.errors import InputError
from tpu_ray.runtime.context import this_runtime
from tpu_ray.training.checkpoint_store import CheckpointStore, DamagedCheckpoint


def if_lead(function: Callable[..., Any], *args: Any) -> Any:
    try:
        return function(*args) if this_runtime().launch.rank == 0 else None
    except (InputError, DamagedCheckpoint) as refusal:
        return refusal
    except Exception as error:  # The errors of gcsfs share no base class.
        raise unreadable(f"{type(error).__name__}: {error}") from error


def unreadable(problem: str) -> GangError:
    """Storage that is out of reach for a moment is worth another try."""
    fix = "Check that every host can reach checkpoint.dir, and resume the run."
    return GangError(Diagnosis(Cause.UNKNOWN, "the checkpoints could not be read", fix, evidence=problem))


def steps(location: str, unfinished: int | None) -> list[int]:
    store = CheckpointStore(location)
    if unfinished is not None:
        store.discard(unfinished)
    return store.steps()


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


def sees_mark(location: str, token: str, rank: int, of: int) -> bool:
    try:
        return CheckpointStore(location).has_mark(token, of)
    except (OSError, InputError):
        return False


def clear_mark(location: str, token: str, rank: int, unmarked: list[int]) -> None:
    if rank not in unmarked:
        CheckpointStore(location).clear_mark(token, rank)
