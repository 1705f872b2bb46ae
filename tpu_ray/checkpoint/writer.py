"""The hosts' side of checkpoints: all that they do in the folder. It imports no Ray, as the driver's side does."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from tpu_ray.checkpoint.store import CheckpointStore, DamagedCheckpoint
from tpu_ray.core.errors import Cause, Diagnosis, GangError, InputError
from tpu_ray.core.messages import Phase
from tpu_ray.core.settings import setting
from tpu_ray.diagnosis.storage import diagnose_storage
from tpu_ray.frameworks.protocol import Engine, Phases, SaveFailedElsewhere
from tpu_ray.runtime.context import on_host


class CheckpointWriter:
    """Saves and restores one host's part of the state. Host 0 also commits, on a thread of its own."""

    def __init__(self, engine: Engine, phases: Phases, is_first_host: bool) -> None:
        self._engine, self._phases, self._is_first_host = engine, phases, is_first_host
        self._committer = ThreadPoolExecutor(1)
        self._commit: Future[None] | None = None

    def close(self) -> None:
        """Lets go of the state. The driver's handle on this object may live on, as in a traceback."""
        self._committer.shutdown(wait=False)
        del self._engine

    def restore(self, location: str) -> str | None:
        """Says what is wrong with the checkpoint, if anything is."""
        try:
            with self._phases.phase(Phase.LOADING):
                self._engine.restore(location)
        except (InputError, MemoryError):
            raise
        except Exception as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                raise
            return f"{type(error).__name__}: {error}"
        return None

    def start_save(self, location: str, step: int, token: str) -> None:
        store = CheckpointStore(location)
        with self._phases.phase(Phase.SAVING):
            self.finish_save()
            with _as_storage_error():
                if self._is_first_host:
                    store.require_writer(token)
                    store.begin(step)
                self._engine.start_save(store.state_location(step))

    def commit(
        self, location: str, token: str, step: int, record: dict[str, Any], history: list[dict[str, Any]], keep: int
    ) -> None:
        """A clean wait on any host means that all have written their part."""
        self.finish_save()

        def commit() -> None:
            store = CheckpointStore(location)
            store.require_writer(token)
            store.commit(step, record, history, keep)

        if self._is_first_host:
            self._commit = self._committer.submit(commit)

    def finish_save(self) -> None:
        with self._phases.phase(Phase.SAVING), _as_storage_error():
            self._engine.wait_for_save()
            commit, self._commit = self._commit, None
            if commit:
                commit.result()

    def is_writing(self) -> bool:
        """Raises the error of a commit that has failed."""
        if self._commit and self._commit.done():
            self.finish_save()
        return self._engine.saving()


@contextmanager
def _as_storage_error() -> Iterator[None]:
    """A save that fails is not the user's code failing, and may well work after a restart."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        summary = f"a checkpoint could not be written; the earlier ones are whole. {problem}"
        fix = f"Check that every host can write to {setting('checkpoint_dir')}, and resume the run."
        if isinstance(error, SaveFailedElsewhere):
            raise GangError(Diagnosis(Cause.PEER_FAILED, summary, fix)) from error
        raise GangError(diagnose_storage(problem, summary) or Diagnosis(Cause.STORAGE_ERROR, summary, fix)) from error


def in_store(function: Callable[..., Any], *args: Any) -> Any:
    """Runs on host 0. A refusal is returned, as it is no failure of the host."""
    try:
        return on_host(0, function, *args)
    except (InputError, DamagedCheckpoint) as refusal:
        return refusal
    except Exception as error:  # The errors of gcsfs share no base class.
        raise unreadable(f"{type(error).__name__}: {error}", [0]) from error


def unreadable(problem: str, ranks: list[int]) -> GangError:
    """Storage that is out of reach for a moment is worth another try."""
    summary = "the checkpoints could not be read"
    fix = f"Check that every host can reach {setting('checkpoint_dir')}, and resume the run."
    found = diagnose_storage(problem, summary) or Diagnosis(Cause.STORAGE_ERROR, summary, fix)
    return GangError(replace(found, hosts=ranks, evidence=problem))


def discard(location: str, unfinished: int, token: str) -> None:
    store = CheckpointStore(location)
    store.require_writer(token)  # A later launch may be saving the same step.
    store.discard(unfinished)


def steps(location: str) -> list[int]:
    return CheckpointStore(location).steps()


def newest_record(location: str) -> dict[str, Any] | None:
    store = CheckpointStore(location)
    return next(filter(None, map(store.record, store.steps())), None)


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
