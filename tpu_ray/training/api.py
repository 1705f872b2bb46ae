"""`tpu_ray.train`: training from any Python program."""

import json
import os
import signal
import uuid
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from tpu_ray import frameworks
from tpu_ray.checkpoint.identity import Claim, loop_settings, storable
from tpu_ray.checkpoint.sharing import prove_shared
from tpu_ray.checkpoint.snapshots import describe_restore
from tpu_ray.checkpoint.store import CheckpointStore
from tpu_ray.core.errors import InputError
from tpu_ray.core.signals import Interrupts
from tpu_ray.gang.controller import GangController
from tpu_ray.gang.gang import Gang
from tpu_ray.tracking.terminal import Terminal
from tpu_ray.training.config import TrainConfig
from tpu_ray.training.controller import TrainContext, TrainController
from tpu_ray.training.evaluation import describe_evaluation
from tpu_ray.workload import Workload

_RESTART = "The gang's runtimes were stopped. Call gang.restart() to start new ones."


@dataclass(frozen=True)
class TrainResult:
    """What `train` gives."""

    losses: list[float] = field(repr=False)
    """Of each step from the first, including those that an earlier launch ran."""
    state_digest: str
    """Equal for equal states, however they were sharded, and whatever failed on the way."""
    eval: dict[str, float]
    """The means of the workload's `evaluate` on held-out batches."""
    restarts: int
    evals: dict[int, dict[str, float]] = field(repr=False)
    """The means at each step at which `eval_every` took them."""


def train(gang: Gang, make_workload: Callable[[], Workload], config: TrainConfig) -> TrainResult:
    """Trains the workload that `make_workload()` gives on each host. It saves, and recovers from failures."""
    controller = gang._controller
    _require_trainable(controller, make_workload, config)
    controller.spec = replace(controller.spec, also_preload=training_modules(controller.spec.framework))
    settings = loop_settings(config.seed, config.batch_size) | {"workload": _describe(make_workload)}
    key, stored = uuid.uuid4().hex, storable(settings)
    claim = Claim(key, stored, config.steps, "if possible" if config.resume else "never", config.resume_allow)
    context = TrainContext(claim, lambda: make_workload, lambda rank: controller.hosts.kill(rank))
    with _saving_on_signals(controller, context.interrupts), _showing_progress(controller, config.steps):
        if config.checkpoint_dir is not None:
            prove_shared(controller, CheckpointStore(os.fspath(config.checkpoint_dir)).location)
        with closing(TrainController(controller, config, context)) as training:
            training.train()
            metrics = training.evaluate()
    losses, evals = list(training.steps.losses), training.evaluator.by_step
    return TrainResult(losses, training.checker.digest, metrics, training.recovery.restarts, evals)


def training_modules(framework: str | None) -> tuple[str, ...]:
    """What runtimes that will train should import ahead of time."""
    return (*frameworks.framework_class(framework).training_modules, "tpu_ray.training.worker") if framework else ()


def _require_trainable(gang: GangController, make_workload: object, config: TrainConfig) -> None:
    spec = gang.spec
    if not callable(make_workload):
        raise TypeError(
            f"train takes what makes a workload on each host, not a {type(make_workload).__name__}. "
            "Pass its class, or functools.partial(cls, ...)."
        )
    if not isinstance(config, TrainConfig):
        raise TypeError(f"train takes a tpu_ray.TrainConfig, not a {type(config).__name__}.")
    if spec.framework is None or spec.isolated:
        raise InputError("Training needs a gang that was reserved with a framework, and without isolated=True.")
    config.layout(spec.shape, gang.sizes[-1])
    if config.profile_window and config.output_dir is None:
        raise InputError("profile_start brings a trace to output_dir, so set that too.")
    config.faults(spec.shape.hosts * gang.sizes[-1])
    gang.running().raise_if_stopped()
    if config.output_dir is not None:
        _require_empty(Path(config.output_dir).expanduser(), config.resume)


def _require_empty(folder: Path, resuming: bool) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Can't use {folder} as output_dir: {error.strerror}.") from None
    if not resuming and (taken := [name for name in ("model", "weights.npz") if (folder / name).exists()]):
        raise InputError(f"{folder / taken[0]} would be overwritten. Move it away, or choose another output_dir.")


def _describe(make_workload: Callable[..., Any]) -> dict[str, Any]:
    """What a resume must match: the callable's name, and those of a partial's arguments that JSON can hold."""
    arguments = {}
    if isinstance(make_workload, partial):
        for name, value in (*enumerate(make_workload.args), *make_workload.keywords.items()):
            with suppress(TypeError, ValueError):
                arguments[str(name)] = json.loads(json.dumps(value))
        make_workload = make_workload.func
    named = make_workload if hasattr(make_workload, "__qualname__") else type(make_workload)
    return {"_target_": f"{named.__module__}.{named.__qualname__}", **arguments}


@contextmanager
def _saving_on_signals(gang: GangController, interrupts: Interrupts) -> Iterator[None]:
    """Once the run is saved, the program gets the signal that it would have got."""

    def stop_at_once() -> None:
        raise KeyboardInterrupt

    try:
        with interrupts.installed(stop_at_once):
            yield
    except KeyboardInterrupt as interrupt:
        if interrupts.received not in (None, signal.SIGINT):
            signal.raise_signal(interrupts.received)
        if gang.dispatcher is None or gang.dispatcher.failure:
            interrupt.add_note(_RESTART)
        raise interrupt.with_traceback(None) from None


@contextmanager
def _showing_progress(gang: GangController, total: int) -> Iterator[None]:
    terminal = Terminal()

    def show(name: str, **fields: Any) -> None:
        if name == "step":
            step, loss = fields["step"], fields["metrics"]["train/loss"]
            terminal.progress("train", step, total, f"step {step}/{total}, loss {loss:.4f}")
        elif name == "layout":
            terminal.say(fields["text"])
        elif name == "evaluated":
            terminal.say(describe_evaluation(fields["step"], fields["metrics"]))
        elif name == "restored":
            terminal.say(describe_restore(**fields))

    with terminal.writes.in_background(), gang.observer.listening(show):
        try:
            yield
        finally:
            terminal.end_progress()
