"""What is added to an unmodified script and its children. None of it touches a device or chooses a mode."""

import multiprocessing
import sys
import threading
import traceback
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

from tpu_ray.core.errors import Cause, Diagnosis, GangError, Severity
from tpu_ray.core.messages import Raised
from tpu_ray.frameworks.protocol import ImportHook, Phases, RuntimeConfig

# After one child raises, `launch` gets this long to pass the error on by itself.
_SIBLINGS_GRACE_S = 5


class ScriptWatch:
    """Hooks into torch_xla once a script imports it."""

    def __init__(self, config: RuntimeConfig, phases: Phases, before_launch: Callable[[], None]) -> None:
        self._config = config
        self._phases = phases
        self._before_launch = before_launch
        self._has_stepped = False

    def install(self, when_imported: ImportHook) -> None:
        when_imported("torch", self._watch_optimizers)
        when_imported("torch_xla", self._watch_torch_xla)

    def _watch_torch_xla(self, torch_xla: ModuleType) -> None:
        from torch_xla._internal import pjrt

        from tpu_ray.frameworks.torch_xla.compiles import watch_compiles
        from tpu_ray.frameworks.torch_xla.without_jax import leave_jax_alone

        leave_jax_alone()
        self._watch_launch(pjrt)
        if self._config.emulated:
            from tpu_ray.frameworks.torch_xla.emulated import link_threads

            link_threads()
        # A data worker that was forked from a busy runtime may have inherited its counters locked.
        if not devices_started():
            watch_compiles(self._phases)

    def _watch_optimizers(self, torch: ModuleType) -> None:
        from torch.optim.optimizer import register_optimizer_step_post_hook

        if self._config.num_hosts > 1:
            register_optimizer_step_post_hook(self._on_step)

    def _on_step(self, optimizer: Any, args: Any, kwargs: Any) -> None:
        if self._has_stepped:
            return
        self._has_stepped = True
        if not _trains_with_others():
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
            return run_multiprocess(*args, **kwargs)

        def run_and_tell(function: Any) -> None:
            try:
                run_child(function)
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
