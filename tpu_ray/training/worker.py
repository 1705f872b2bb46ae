"""The object that lives in each runtime while a workload trains."""

import gc
import hashlib
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tpu_ray.checkpoint.writer import CheckpointWriter
from tpu_ray.core.messages import DeviceMemory, NewInputs, Phase, StateCheck
from tpu_ray.core.transfer import File, files_below
from tpu_ray.frameworks.batches import describe_batch, load_batch
from tpu_ray.frameworks.protocol import Pieces
from tpu_ray.runtime.context import this_runtime
from tpu_ray.training.blocks import Block, cut_block
from tpu_ray.training.config import Fault, TrainConfig
from tpu_ray.training.export_checks import broken_export, find_export_problem
from tpu_ray.workload import Rows, Workload

# Progress has to fit in one datagram.
_MAX_INPUTS = 10_000


@dataclass(frozen=True)
class FinishedStep:
    """One host's result of one step."""

    step: int
    metrics: dict[str, float]
    duration_s: float
    own_work_s: float
    """Before the host joined the step."""


@dataclass(frozen=True)
class StepReport:
    """What a host answers to a call of steps."""

    finished: list[FinishedStep]
    held: bool
    """The next step was not run, because its batch has new shapes."""
    saving: bool
    memory: list[DeviceMemory] = field(default_factory=list)


class TrainWorker:
    """Holds the workload and its state on one host, and does what the controller asks of them."""

    def __init__(self, make_workload: Callable[[], Workload], config: TrainConfig, compiled: bytes | None) -> None:
        runtime = this_runtime()
        assert runtime.framework is not None
        self._framework, self._progress, self._config = runtime.framework, runtime.progress, config
        self._is_first_host = runtime.config.rank == 0
        runtime.announce_sigterm(True)
        with self._progress.phase(Phase.LOADING):
            self._workload = make_workload()
            if missing := [name for name in ("init", "batch", "step") if not hasattr(self._workload, name)]:
                raise TypeError(f"{type(self._workload).__name__} is not a Workload: it lacks {', '.join(missing)}.")
            self._engine = self._framework.engine(
                self._workload, seed=config.seed, batch_size=config.batch_size, sharded=config.sharding == "fsdp"
            )
            if compiled:
                self._engine.import_compiled(compiled)
        self._loaded: tuple[str, int, Any] | None = None
        self._program = self._inputs = ""
        self._held = False
        self._in_flight: deque[tuple[int, Callable[[], dict[str, float]], float]] = deque()
        self._last_finish = self._load_s = 0.0
        self._writer = CheckpointWriter(self._engine, self._progress, self._is_first_host)
        self._pieces: Pieces | None = None
        self._export: TemporaryDirectory[str] | None = None

    def checkpoint_writer(self) -> CheckpointWriter:
        return self._writer

    def close(self) -> None:
        """Frees the devices for whatever the gang does next."""
        this_runtime().announce_sigterm(False)
        self._writer.close()
        del self._engine, self._workload
        self._in_flight.clear()
        gc.collect()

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
            return (self._engine.export_compiled(), self._engine.cache_entry()) if self._is_first_host else None
        except Exception as error:  # As with host callbacks. Training can go on without.
            return f"{type(error).__name__}: {error}"

    def initialize(self) -> None:
        self._engine.initialize()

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
        self._export = TemporaryDirectory(prefix="export-") if self._is_first_host else None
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

    def _batch(self, kind: str, step: int) -> Any:
        if self._loaded is None or self._loaded[:2] != (kind, step):
            config = self._config
            rows = Rows(config.seed, step, "train" if kind == "step" else "eval", config.batch_size, self._engine.rows)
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
        return StepReport(finished, self._held, self._writer.is_writing(), memory)
