"""What is added to an unmodified script and its children. None of it touches a device or chooses a mode."""

import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from types import FrameType, ModuleType
from typing import Any, ClassVar

from tpu_ray.core.errors import Cause, Diagnosis, GangError, Severity
from tpu_ray.core.messages import Phase, Raised
from tpu_ray.core.signals import catches
from tpu_ray.core.tracebacks import condensed
from tpu_ray.frameworks.protocol import ImportHook, Phases, RuntimeConfig

# After one child raises, `launch` gets this long to pass the error on by itself.
_SIBLINGS_GRACE_S = 5


class ScriptWatch:
    """Hooks into torch_xla once a script imports it."""

    _installed: ClassVar["ScriptWatch | None"] = None

    def __init__(self, config: RuntimeConfig, phases: Phases, before_launch: Callable[[], None]) -> None:
        self._config = config
        self._phases = phases
        self._before_launch = before_launch
        self._finish_replica: Callable[[], None] = lambda: None
        self._reduced = 0
        """How many numbers this process has summed with other replicas."""
        self._first_steps: dict[int, int | None] = {}
        """By optimizer: `_reduced` at its first step, and None from its second on."""

    def install(self, when_imported: ImportHook) -> None:
        if inherited := ScriptWatch._installed:  # A forked child has its parent's hooks, but none of its threads.
            inherited._phases = self._phases
            if "torch_xla" in sys.modules:
                inherited._watch_compiles()
            return
        ScriptWatch._installed = self
        when_imported("torch", self._watch_optimizers)
        when_imported("torch_xla", self._watch_torch_xla)

    def _watch_torch_xla(self, torch_xla: ModuleType) -> None:
        from torch_xla._internal import pjrt

        from tpu_ray.frameworks.torch_xla.endpoints import accept_bare_endpoints
        from tpu_ray.frameworks.torch_xla.without_jax import leave_jax_alone

        leave_jax_alone()
        accept_bare_endpoints()
        self._watch_launch(pjrt)
        if self._config.emulated:
            from tpu_ray.frameworks.torch_xla.emulated import link_replicas

            self._finish_replica = link_replicas(self._config, lambda: self._phases.phase(Phase.JOINING))
        self._watch_collectives()
        self._watch_compiles()

    def _watch_compiles(self) -> None:
        from tpu_ray.frameworks.torch_xla.compiles import watch_compiles

        # A data worker that was forked from a busy runtime may have inherited its counters locked.
        if not devices_started():
            watch_compiles(self._phases)

    def _watch_optimizers(self, torch: ModuleType) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        register_optimizer_step_post_hook(self._on_step)

    def _watch_collectives(self) -> None:
        import torch
        import torch_xla.core.xla_model as xm

        def watched(original: Callable[..., Any], *, reduces: bool) -> Callable[..., Any]:
            @wraps(original)
            def collective(*args: Any, **kwargs: Any) -> Any:
                if torch.compiler.is_compiling():  # Dynamo can't trace the rest.
                    return original(*args, **kwargs)
                _refuse_unlaunched_replicas()
                if reduces:
                    given = args[1] if len(args) > 1 else kwargs.get("inputs", kwargs.get("input", []))
                    self._reduced += sum(own.numel() for own in (given if isinstance(given, list | tuple) else [given]))
                return original(*args, **kwargs)

            return collective

        for name in ("all_reduce", "reduce_scatter", "all_gather"):
            setattr(xm, name, watched(getattr(xm, name), reduces="reduce" in name))

    def _on_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        import torch

        if torch.compiler.is_compiling():
            return
        is_first, before = not self._first_steps, self._first_steps.get(id(optimizer))
        self._first_steps[id(optimizer)] = None if id(optimizer) in self._first_steps else self._reduced
        if before is not None and _must_reduce() and self._reduced - before < _count_gradients(optimizer):
            summary = "the replicas step an optimizer without summing its gradients, so each trains its own model"
            fix = "Call `xm.optimizer_step(optimizer)` in place of `optimizer.step()`, or use DistributedDataParallel."
            everyone = list(range(self._config.num_hosts))
            self._phases.warn(Diagnosis(Cause.HOSTS_INDEPENDENT, summary, fix, everyone, severity=Severity.WARNING))
        if is_first and self._config.num_hosts > 1 and not _trains_with_others():
            self._phases.warn(
                Diagnosis(
                    Cause.HOSTS_INDEPENDENT,
                    "the script steps an optimizer with world size 1 and no SPMD, so each of the "
                    f"{self._config.num_hosts} hosts trains its own model",
                    "Call `xr.use_spmd()` before the first tensor, and shard each batch with `xs.mark_sharding`. Or "
                    "run the training in `torch_xla.launch(fn)`, and step with `xm.optimizer_step(optimizer)`.",
                    list(range(self._config.num_hosts)),
                    severity=Severity.WARNING,
                )
            )

    def _watch_launch(self, pjrt: Any) -> None:
        run_multiprocess, run_child = pjrt.run_multiprocess, pjrt._SpawnFn.__call__

        @wraps(run_multiprocess)
        def run_with_clean_variables(*args: Any, **kwargs: Any) -> Any:
            self._before_launch()
            with _sigterm_passed_on():
                return run_multiprocess(*args, **kwargs)

        def run_and_tell(function: Any) -> None:
            try:
                run_child(function)
                self._finish_replica()
                if multiprocessing.parent_process():
                    self._phases.end()
            except Exception as error:
                if multiprocessing.parent_process():
                    self._tell_unless_launch_ends(error)
                raise

        pjrt.run_multiprocess, pjrt._SpawnFn.__call__ = run_with_clean_variables, run_and_tell

    def _tell_unless_launch_ends(self, error: Exception) -> None:
        """`launch` raises only when all its children are done, and the others may wait for this one for ever."""
        known = error.diagnosis if isinstance(error, GangError) else None
        raised = Raised(f"{type(error).__name__}: {error}", "".join(traceback.format_exception(error)), known)
        timer = threading.Timer(_SIBLINGS_GRACE_S, self._phases.give_up, [raised])
        timer.daemon = True
        timer.start()


@contextmanager
def _sigterm_passed_on() -> Iterator[None]:
    """The children have the model, and would be killed if their parent ended first."""
    parent, before = os.getpid(), signal.getsignal(signal.SIGTERM)

    def pass_on(number: int, frame: FrameType | None) -> None:
        if os.getpid() == parent:
            # A script with a handler here may have its own way to tell them.
            for child in multiprocessing.active_children():
                if not callable(before) or catches(child.pid or 0, number):
                    child.terminate()
            if callable(before):
                before(number, frame)
        else:  # A forked child has inherited this.
            signal.signal(number, before)
            signal.raise_signal(number)

    is_main = threading.current_thread() is threading.main_thread()
    if is_main:
        signal.signal(signal.SIGTERM, pass_on)
    try:
        yield
    finally:
        if is_main:
            signal.signal(signal.SIGTERM, before)


def _refuse_unlaunched_replicas() -> None:
    """accelerate counts every chip as a replica, whether or not anything runs on it. `launch` uses other threads."""
    if threading.current_thread() is not threading.main_thread() or not devices_started():
        return
    import torch_xla
    import torch_xla.runtime as xr

    if torch_xla._XLAC._xla_get_replication_devices_count() > 1 and xr.addressable_device_count() > 1:
        raise GangError(
            Diagnosis(
                Cause.UNSUPPORTED_CALL,
                "the script counts every chip as a replica, but runs on only one of each host's, so its first "
                "collective would never end",
                "Run it once for each chip, with `tpu-ray exec --launch`. For FSDP v2, give `--env XLA_USE_SPMD=1`.",
                evidence=condensed("".join(traceback.format_stack()[:-2])),
            )
        )


def _count_gradients(optimizer: Any) -> int:
    return sum(own.grad.numel() for group in optimizer.param_groups for own in group["params"] if own.grad is not None)


def _must_reduce() -> bool:
    """With replicas, unless another backend than XLA's links them, or a graph of Dynamo's may."""
    import torch.distributed as dist

    if (dynamo := sys.modules.get("torch._dynamo.utils")) and dynamo.counters.get("stats"):
        return False
    if not devices_started() or (dist.is_initialized() and dist.get_backend() != "xla"):
        return False
    return bool(sys.modules["torch_xla"]._XLAC._xla_get_replication_devices_count() > 1)


def devices_started() -> bool:
    return "torch_xla" in sys.modules and bool(sys.modules["torch_xla"]._XLAC._xla_runtime_is_initialized())


def _trains_with_others() -> bool:
    import torch.distributed as dist

    if dist.is_initialized() and dist.get_world_size() > 1:
        return True
    if not devices_started():
        return False
    import torch_xla
    import torch_xla.runtime as xr

    # Not `xr.world_size()`, which would keep this answer for the rest of the script.
    return bool(xr.is_spmd() or (torch_xla._XLAC._xla_get_replication_devices_count() and xr.global_device_count() > 1))
