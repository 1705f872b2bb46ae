"""The object that lives in each runtime while a workload trains."""

import hashlib
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tpu_ray.checkpoint.store import CheckpointStore
from tpu_ray.core.errors import Cause, Diagnosis, GangError, InputError
from tpu_ray.core.messages import DeviceMemory, NewInputs, Phase, PreemptionNotice
from tpu_ray.core.signals import handle_in_this_process
from tpu_ray.core.transfer import File, files_below
from tpu_ray.diagnosis.storage import diagnose_storage
from tpu_ray.frameworks.batches import describe_batch, load_batch
from tpu_ray.frameworks.protocol import Pieces, SaveFailedElsewhere
from tpu_ray.runtime.context import this_runtime
from tpu_ray.training.blocks import Block, cut_block
from tpu_ray.training.config import Fault, TrainConfig
from tpu_ray.training.export_checks import broken_export, find_export_problem
from tpu_ray.workload import Rows, Workload

# Progress has to fit in one datagram.
_MAX_INPUTS = 10_000


@dataclass(frozen=True)
class FinishedStep:
    step: int
    metrics: dict[str, float]
    duration_s: float
    own_work_s: float
    """Before the host joined the step."""


@dataclass(frozen=True)
class StepReport:
    finished: list[FinishedStep]
    held: bool
    """The next step was not run, because its batch has new shapes."""
    saving: bool
    memory: list[DeviceMemory] = field(default_factory=list)


@dataclass(frozen=True)
class StateCheck:
    checksums: dict[str, int]
    non_finite: frozenset[str]
    """The arrays with NaN or infinity in them."""


class TrainWorker:
    def __init__(self, make_workload: Callable[[], Workload], plan: TrainConfig, compiled: bytes | None) -> None:
        runtime = this_runtime()
        assert runtime.framework is not None
        self._framework, self._progress, self._plan = runtime.framework, runtime.progress, plan
        self._is_lead = runtime.config.rank == 0
        # From a thread, since the handler may have interrupted a send.
        notice = PreemptionNotice("its runtime received SIGTERM", takes_host=False)
        handle_in_this_process(
            signal.SIGTERM, lambda *_: threading.Thread(target=runtime.channel.send, args=[notice]).start()
        )
        with self._progress.phase(Phase.LOADING):
            self._workload = make_workload()
            if missing := [name for name in ("init", "batch", "step") if not hasattr(self._workload, name)]:
                raise TypeError(f"{type(self._workload).__name__} is not a Workload: it lacks {', '.join(missing)}.")
            self._engine = self._framework.engine(
                self._workload, seed=plan.seed, batch_size=plan.batch_size, sharded=plan.sharded
            )
            if compiled:
                self._engine.import_compiled(compiled)
        self._loaded: tuple[str, int, Any] | None = None
        self._program = self._inputs = ""
        self._held = False
        self._in_flight: deque[tuple[int, Callable[[], dict[str, float]], float]] = deque()
        self._last_finish = self._load_s = 0.0
        self._committer = ThreadPoolExecutor(1)
        self._commit: Future[None] | None = None
        self._pieces: Pieces | None = None
        self._export: TemporaryDirectory[str] | None = None

    def can_evaluate(self) -> bool:
        return hasattr(self._workload, "evaluate")

    def fingerprint(self, kind: str, step: int) -> tuple[str, bool]:
        """Of what this step would run, and whether it has yet to be compiled."""
        batch = self._batch(kind, step)
        inputs = describe_batch(batch)
        if kind == "step":
            self._inputs, self._held = inputs, False
            self._progress.hold(None)
        is_new = not self._engine.has_compiled(kind, batch)
        self._program = f"batch: {inputs}\n{self._engine.program(kind, batch) if is_new else ''}"
        return hashlib.sha256(self._program.encode()).hexdigest(), is_new

    def program_text(self, wanted: bool) -> str:
        return self._program if wanted else ""

    def cache_key(self, kind: str, step: int) -> str | None:
        with self._progress.phase(Phase.COMPILING):
            return self._engine.cache_key(kind, self._batch(kind, step))

    def compile(self, kind: str, step: int, cached: bytes | None) -> tuple[int | None, list[DeviceMemory]]:
        with self._progress.phase(Phase.COMPILING):
            return self._engine.compile(kind, self._batch(kind, step), cached), self._framework.device_memory()

    def export_compiled(self) -> tuple[bytes, bytes | None] | str | None:
        """For restarts, and for the cache. One host's programs serve all. A string says why there are none."""
        try:
            return (self._engine.export_compiled(), self._engine.cache_entry()) if self._is_lead else None
        except Exception as error:  # As with host callbacks. Training can go on without.
            return f"{type(error).__name__}: {error}"

    def initialize(self) -> None:
        self._engine.initialize()

    def restore(self, location: str) -> str | None:
        """Says what is wrong with the checkpoint, if anything is."""
        try:
            with self._progress.phase(Phase.LOADING):
                self._engine.restore(location)
        except (InputError, MemoryError):
            raise
        except Exception as error:
            if "RESOURCE_EXHAUSTED" in str(error):
                raise
            return f"{type(error).__name__}: {error}"
        return None

    def reset_hyperparameters(self) -> None:
        with self._progress.phase(Phase.LOADING):
            self._engine.reset_hyperparameters()

    def train(self, steps: range, faults: list[Fault], read_memory: bool) -> StepReport:
        """Dispatches each step and waits only for the one before, so that the devices always have work."""
        finished, memory = [], []
        for step in steps:
            if self._held:
                break
            for fault in faults:
                if (fault.step, fault.host) == (step, this_runtime().config.rank):
                    fault.strike()
            if not self._in_flight:
                self._last_finish = time.monotonic()
            batch = self._batch("step", step)
            if (inputs := describe_batch(batch)) == self._inputs:
                if read_memory and step == steps[0]:
                    memory = self._framework.device_memory()
                self._progress.dispatched(step)
                self._in_flight.append((step, self._engine.dispatch("step", batch), self._load_s))
            else:
                self._held = True
                self._progress.hold(NewInputs(step, self._inputs[:_MAX_INPUTS], inputs[:_MAX_INPUTS]))
            finished += self._finish_steps(leave=0 if self._held else 1)
        return self._report(finished, memory)

    def drain(self) -> StepReport:
        return self._report(self._finish_steps(leave=0), [])

    def evaluate(self, index: int) -> dict[str, float]:
        return self._engine.dispatch("evaluate", self._batch("evaluate", index))()

    def checksums(self) -> StateCheck:
        return StateCheck(self._engine.checksums(), frozenset(self._engine.non_finite()))

    def read_block(self, name: str, index: int, max_bytes: int) -> Block:
        """An array's blocks are read in order, from a copy on the host that lasts until the last."""
        pieces = self._pieces if index and self._pieces else self._engine.pieces(name)
        block = cut_block(pieces, index, max_bytes)
        self._pieces = None if block.is_last else pieces
        return block

    def export(self) -> list[File]:
        """What the workload has exported here. Only host 0 has anything."""
        if not hasattr(self._workload, "export"):
            return []
        self._export = TemporaryDirectory(prefix="export-") if self._is_lead else None
        folder = Path(self._export.name) if self._export else None
        with self._progress.phase(Phase.SAVING):
            self._engine.export(folder)
            if folder is None:
                return []
            files = files_below(folder)
            if problem := find_export_problem(folder):
                raise broken_export(problem, "\n".join(f"{file.name}: {file.num_bytes} bytes" for file in files))
        return files

    def discard_export(self) -> None:
        if self._export:
            self._export.cleanup()

    def start_save(self, store: str, step: int, writer: str) -> None:
        checkpoints = CheckpointStore(store)
        with self._progress.phase(Phase.SAVING):
            self.finish_save()
            if self._is_lead:
                _saving(checkpoints.require_writer, writer)
                _saving(checkpoints.begin, step)
            _saving(self._engine.start_save, checkpoints.state_location(step))

    def commit(
        self, store: str, writer: str, step: int, record: dict[str, Any], history: list[dict[str, Any]], keep: int
    ) -> None:
        """A clean wait on any host means that all have written their part."""
        self.finish_save()

        def commit() -> None:
            checkpoints = CheckpointStore(store)
            checkpoints.require_writer(writer)
            checkpoints.commit(step, record, history, keep)

        if self._is_lead:
            self._commit = self._committer.submit(commit)

    def finish_save(self) -> None:
        with self._progress.phase(Phase.SAVING):
            _saving(self._engine.wait_for_save)
            commit, self._commit = self._commit, None
            if commit:
                _saving(commit.result)

    def _batch(self, kind: str, step: int) -> Any:
        if self._loaded is None or self._loaded[:2] != (kind, step):
            plan = self._plan
            rows = Rows(plan.seed, step, "train" if kind == "step" else "eval", plan.batch_size, self._engine.rows)
            began = time.monotonic()
            self._loaded = kind, step, load_batch(self._workload, rows)
            self._load_s = time.monotonic() - began
        return self._loaded[2]

    def _finish_steps(self, leave: int) -> list[FinishedStep]:
        finished = []
        while len(self._in_flight) > leave:
            step, wait, own_work_s = self._in_flight.popleft()
            metrics = wait()
            now = time.monotonic()
            finished.append(FinishedStep(step, metrics, now - self._last_finish, own_work_s))
            self._last_finish = now
            self._progress.finished(step)
        return finished

    def _report(self, finished: list[FinishedStep], memory: list[DeviceMemory]) -> StepReport:
        if self._commit and self._commit.done():
            self.finish_save()
        return StepReport(finished, self._held, self._engine.saving(), memory)


def _saving(action: Callable[..., Any], *args: Any) -> None:
    """A save that fails is not the user's code failing, and may well work after a restart."""
    try:
        action(*args)
    except InputError:
        raise
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
        summary = f"a checkpoint could not be written; the earlier ones are whole. {problem}"
        fix = "Check that every host can write to checkpoint.dir, and resume the run."
        if isinstance(error, SaveFailedElsewhere):
            raise GangError(Diagnosis(Cause.PEER_FAILED, summary, fix)) from error
        raise GangError(diagnose_storage(problem, summary) or Diagnosis(Cause.STORAGE_ERROR, summary, fix)) from error
