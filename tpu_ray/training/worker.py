"""The object that lives in each runtime while a workload trains."""

import gc
import hashlib
import time
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tpu_ray.checkpoint.reading import SavedState
from tpu_ray.checkpoint.snapshot_writer import SnapshotRequest, SnapshotTaken, SnapshotWriter
from tpu_ray.checkpoint.writer import CheckpointWriter
from tpu_ray.core.errors import Cause, Diagnosis, GangError, InputError
from tpu_ray.core.messages import DeviceMemory, NewInputs, Phase, StateCheck
from tpu_ray.core.transfer import File, files_below
from tpu_ray.frameworks.batches import describe_batch
from tpu_ray.frameworks.protocol import Pieces, TakenWeights
from tpu_ray.runtime.context import this_runtime
from tpu_ray.runtime.snapshot_file import SnapshotFiles
from tpu_ray.slices.layout import Layout, PlacedArray
from tpu_ray.training.blocks import Block, cut_block
from tpu_ray.training.config import Fault, TrainConfig
from tpu_ray.training.exporter import Exporter
from tpu_ray.training.loader import BatchLoader, Position
from tpu_ray.workload import Rows, Workload, optional_method

# Progress has to fit in one datagram.
_MAX_INPUTS = 10_000


@dataclass(frozen=True)
class StepRequest:
    """What the driver asks of every host in one call."""

    steps: range
    ahead: int
    """How many steps a host leaves on its devices while it gets the next one ready."""
    checks: Collection[int]
    """The steps after which the state is checked."""
    faults: list[Fault]
    read_memory: bool
    snapshot: SnapshotRequest | None


@dataclass(frozen=True)
class FinishedStep:
    """One host's result of one step."""

    step: int
    metrics: dict[str, float]
    duration_s: float
    input_wait_s: float
    batch_digest: int
    state: StateCheck | None = None


@dataclass(frozen=True)
class StepReport:
    """What a host answers to a call of steps."""

    finished: list[FinishedStep]
    held: bool
    """The next step was not run, because its batch has new shapes."""
    saving: bool
    memory: list[DeviceMemory] = field(default_factory=list)
    snapshot: tuple[SnapshotTaken, Position] | None = None
    """Taken after the last of the steps."""


@dataclass(frozen=True)
class WorkerFacts:
    """What a host's workload is like."""

    rows: tuple[int, ...]
    iterates: bool
    can_evaluate: bool
    load_error: str = ""
    """Why the programs that were compiled earlier did not load."""


@contextmanager
def _refusing() -> Iterator[None]:
    """Raised and not returned, since the other hosts may have gone on into a collective."""
    try:
        yield
    except InputError as error:
        raise GangError(Diagnosis(Cause.USER_ERROR, str(error), "", permanent=True, bad_input=True)) from error


class TrainWorker:
    """Holds the workload and its state on one host, and does what the controller asks of them."""

    def __init__(
        self, make_workload: Callable[[], Workload], config: TrainConfig, layout: Layout, compiled: bytes | None
    ) -> None:
        runtime = this_runtime()
        assert runtime.framework is not None
        self._framework, self._progress, self._config = runtime.framework, runtime.progress, config
        self._is_first_host = runtime.config.rank == 0
        runtime.announce_sigterm(True)
        with self._progress.phase(Phase.LOADING):
            self._workload = make_workload()
            self._iterates = optional_method(self._workload, "batch_iterator") is not None
            needs_batch = not self._iterates or (self._can_evaluate() and config.eval_batches)
            needed = ("init", "batch", "step") if needs_batch else ("init", "step")
            if missing := [name for name in needed if not hasattr(self._workload, name)]:
                raise TypeError(f"{type(self._workload).__name__} is not a Workload: it lacks {', '.join(missing)}.")
            with _refusing():
                self._engine = self._framework.engine(
                    self._workload, seed=config.seed, batch_size=config.batch_size, layout=layout
                )
            self._load_error = ""
            try:
                if compiled:
                    self._engine.import_compiled(compiled)
            except Exception as error:
                self._load_error = f"{type(error).__name__}: {error}"
        self._loader: BatchLoader
        self._program = self._inputs = ""
        self._held = False
        self._in_flight: deque[tuple[int, Callable[[], dict[str, float]], float, int]] = deque()
        self._last_finish = self._waited_s = 0.0
        self._writer = CheckpointWriter(self._engine, self._progress, self._is_first_host)
        files = SnapshotFiles(runtime.snapshot_descriptors)
        self._snapshots = SnapshotWriter(self._engine, files, self._progress, runtime.config.rank)
        self._pieces: Pieces | None = None
        self._trace_folder: TemporaryDirectory[str] | None = None
        self._tracing = ExitStack()
        self._mark_step: Callable[[int], AbstractContextManager[object]] = nullcontext

    def checkpoint_writer(self) -> CheckpointWriter:
        return self._writer

    def snapshot_writer(self) -> SnapshotWriter:
        return self._snapshots

    def close(self) -> None:
        """Frees the devices for whatever the gang does next."""
        this_runtime().announce_sigterm(False)
        self._writer.close()
        self._snapshots.close()
        self._tracing.close()
        if hasattr(self, "_loader"):
            self._loader.close()
            del self._loader
        del self._engine, self._workload
        self._in_flight.clear()
        gc.collect()

    def facts(self) -> WorkerFacts:
        return WorkerFacts(self._engine.rows, self._iterates, self._can_evaluate(), self._load_error)

    @_refusing()
    def placement(self) -> tuple[list[PlacedArray], int] | None:
        """The arrays with their specs, and the bytes of `init`'s constants. Every host checks, and host 0 answers."""
        arrays = self._engine.placed_arrays()
        return (arrays, self._engine.constant_bytes()) if self._is_first_host else None

    def open_input(self, shard_index: int, shard_count: int) -> None:
        config = self._config
        rows = Rows(config.seed, 1, "train", config.batch_size, self._engine.rows, shard_index, shard_count)
        self._loader = BatchLoader(self._workload, rows, config, self._progress.warn)

    def input_position(self) -> Position:
        return self._loader.position

    def seek(self, step: int, position: Position) -> int | None:
        return self._loader.seek(step, position)

    @_refusing()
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

    @_refusing()
    def warm_start(self) -> bool:
        with self._progress.phase(Phase.LOADING):
            return self._engine.warm_start()

    @_refusing()
    def take_weights(self, source: SavedState) -> TakenWeights:
        with self._progress.phase(Phase.LOADING):
            return self._engine.take_weights(source.arrays())

    def reset_hyperparameters(self) -> None:
        with self._progress.phase(Phase.LOADING):
            self._engine.reset_hyperparameters()

    def train(self, request: StepRequest) -> StepReport:
        """Dispatches each step and waits only for earlier ones, so that the devices always have work."""
        steps, snapshot, finished, memory = request.steps, request.snapshot, [], []
        for step in steps:
            if self._held:
                break
            for fault in request.faults:
                if (fault.step, fault.host) == (step, this_runtime().config.rank):
                    fault.strike()
            if not self._in_flight:
                self._last_finish = time.monotonic()
            began = time.monotonic()
            batch = self._loader.peek()
            self._waited_s += time.monotonic() - began  # A step that is held comes here twice.
            self._loader.load_ahead()
            if (inputs := describe_batch(batch.arrays)) == self._inputs:
                if request.read_memory and step == steps[0]:
                    memory = self._framework.device_memory()
                self._progress.dispatched(step)
                with self._mark_step(step):
                    wait = self._engine.dispatch("step", batch.arrays)
                self._in_flight.append((step, wait, self._waited_s, batch.after.digest or 0))
                self._waited_s = 0.0
                self._loader.advance()
            else:
                self._held = True
                self._progress.hold(NewInputs(step, self._inputs[:_MAX_INPUTS], inputs[:_MAX_INPUTS]))
            is_checked = step in request.checks and not self._held
            finished += self._finish_steps(leave=0 if self._held or is_checked else request.ahead)
            if is_checked:
                finished[-1] = replace(finished[-1], state=self.checksums())
        if snapshot is None or self._held:
            return self._report(finished, memory)
        report = self._report(finished + self._finish_steps(leave=0), memory)
        return replace(report, snapshot=(self._snapshots.take(snapshot), self._loader.position))

    def drain(self) -> StepReport:
        return self._report(self._finish_steps(leave=0), [])

    def evaluate(self, index: int) -> dict[str, float]:
        return self._engine.dispatch("evaluate", self._batch("evaluate", index))()

    def checksums(self) -> StateCheck:
        with self._progress.phase(Phase.CHECKING):
            return StateCheck(self._engine.checksums(), frozenset(self._engine.non_finite()))

    def read_block(self, name: str, index: int, max_bytes: int) -> Block:
        """An array's blocks are read in order, from a copy on the host that lasts until the last."""
        pieces = self._pieces if index and self._pieces else self._engine.pieces(name)
        block = cut_block(pieces, index, max_bytes)
        self._pieces = None if block.is_last else pieces
        return block

    def exporter(self) -> Exporter:
        config = this_runtime().config
        return Exporter(self._workload, self._engine, self._progress, config.rank, config.num_hosts)

    def start_trace(self) -> str | None:
        """Says what went wrong, if anything did."""
        try:
            self._trace_folder = TemporaryDirectory(prefix="trace-")
            self._mark_step = self._tracing.enter_context(self._framework.trace(Path(self._trace_folder.name)))
        except (OSError, RuntimeError) as error:  # As when the workload has started a trace of its own.
            return f"{type(error).__name__}: {error}"
        return None

    def stop_trace(self) -> File | str:
        self._mark_step = nullcontext
        try:
            with self._progress.phase(Phase.SAVING):
                self._tracing.close()
        except (OSError, RuntimeError) as error:
            return f"{type(error).__name__}: {error}"
        files = files_below(Path(self._trace_folder.name)) if self._trace_folder else []
        return next((file for file in files if file.name.endswith(".xplane.pb")), "It has written no trace.")

    def discard_trace(self) -> None:
        if self._trace_folder:
            self._trace_folder.cleanup()

    def _can_evaluate(self) -> bool:
        return hasattr(self._workload, "evaluate")

    def _batch(self, kind: str, index: int) -> Any:
        """For "step" it is the next one, whatever its number."""
        return (self._loader.peek() if kind == "step" else self._loader.held_out(index)).arrays

    def _finish_steps(self, leave: int) -> list[FinishedStep]:
        finished = []
        while len(self._in_flight) > leave:
            step, wait, waited_s, digest = self._in_flight.popleft()
            metrics = wait()
            now = time.monotonic()
            finished.append(FinishedStep(step, metrics, now - self._last_finish, waited_s, digest))
            self._last_finish = now
            self._progress.finished(step)
        return finished

    def _report(self, finished: list[FinishedStep], memory: list[DeviceMemory]) -> StepReport:
        return StepReport(finished, self._held, self._writer.is_writing(), memory)
