"""Starts JAX on one host of a slice."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

from tpu_ray.core.errors import GangError
from tpu_ray.core.messages import DeviceMemory, Devices, Phase
from tpu_ray.core.text import host_and_port
from tpu_ray.diagnosis.agreement import diagnose_devices
from tpu_ray.frameworks.jax.pending import PendingWork
from tpu_ray.frameworks.jax.script_checkpoints import watch_orbax
from tpu_ray.frameworks.protocol import Engine, ImportHook, Phases, RuntimeConfig
from tpu_ray.frameworks.rendezvous import await_coordinator
from tpu_ray.slices.layout import Layout

if TYPE_CHECKING:
    from tpu_ray.workload import Workload

_COMPILE_EVENTS = "/jax/core/compile/"
# The driver's deadlines give a better diagnosis than JAX's, so JAX's must not expire first.
_NEVER_S = 7 * 24 * 3600


@contextmanager
def _sigterm_handler_kept() -> Iterator[None]:
    """JAX puts a native handler in place of the script's as it joins, and libtpu may as it starts."""
    try:
        yield
    finally:
        handler = signal.getsignal(signal.SIGTERM)  # Python knows nothing of a native one.
        if callable(handler) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


class Jax:
    """The `Framework` for JAX."""

    modules: ClassVar[tuple[str, ...]] = ("jax", "tpu_ray.frameworks.jax.devices")
    training_modules: ClassVar[tuple[str, ...]] = ("tpu_ray.frameworks.jax.engine", "optax", "flax.linen")
    scripts_start_children: ClassVar[bool] = False
    emulated_script_note: ClassVar[str | None] = None

    def __init__(self, config: RuntimeConfig, phases: Phases) -> None:
        self._config = config
        self._phases = phases
        self._peaks: dict[int, int] = {}
        self._pending = PendingWork(config.emulated)

    @staticmethod
    def variables(config: RuntimeConfig) -> dict[str, str]:
        variables = {
            # It swallows SIGTERM, which only a script may want.
            **({} if config.for_script else {"JAX_ENABLE_PREEMPTION_SERVICE": "false"}),
            # Kernels embed their source's path, and each host has the user's files in a folder of its own.
            "JAX_HLO_SOURCE_FILE_CANONICALIZATION_REGEX": r"^.*/tpu-ray(?:-\w+/code|/exec/[\w-]+)/",
        }
        if config.emulated:
            return variables | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(config.shape.devices_per_host)}
        # Naming the TPU makes a missing libtpu an error, where JAX would otherwise fall back to the CPU.
        return variables | {"JAX_PLATFORMS": "tpu,cpu"}

    @staticmethod
    def portable(value: Any) -> Any:
        jax = sys.modules["jax"]
        if isinstance(value, jax.Device):
            return repr(value)
        if not isinstance(value, jax.Array):
            return value
        if not (value.is_fully_addressable or value.is_fully_replicated):
            raise ValueError(
                f"An array of shape {value.shape} is sharded across hosts, so no host can return it. Return its "
                "addressable_shards' data, or jax.experimental.multihost_utils.process_allgather(x, tiled=True)."
            )
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        return jax.device_get(jax.random.key_data(value) if is_key else value)

    def start(self) -> Devices:
        with self._phases.phase(Phase.IMPORTING):
            import jax
        self._join(jax)
        return self._find_devices(jax)

    def start_on_import(self, when_imported: ImportHook) -> None:
        when_imported("jax", self._join_for_script)
        if self._config.check_storage and self._config.num_hosts > 1 and not self._config.isolated:
            when_imported("orbax.checkpoint", watch_orbax)

    def _join_for_script(self, jax: ModuleType) -> None:
        from jax._src import xla_bridge

        with _sigterm_handler_kept():
            self._join(jax)
        backends = xla_bridge.backends

        def start_backends_watched() -> Any:
            xla_bridge.backends = backends
            with _sigterm_handler_kept():
                self._check_script_devices(self._find_devices(jax))
            return backends()

        # JAX has no public hook for the moment at which a script first wants its devices.
        xla_bridge.backends = start_backends_watched

    def _check_script_devices(self, seen: Devices) -> None:
        config = self._config
        platform = "cpu" if config.emulated else "tpu"
        found = diagnose_devices(
            [seen] * config.num_hosts, platform, config.shape.devices_per_host, isolated=config.isolated
        )
        if found and config.check_devices:
            raise GangError(replace(found, evidence=str(seen), check="devices"))

    def _find_devices(self, jax: ModuleType) -> Devices:
        # A second rendezvous, inside libtpu.
        with self._phases.phase(Phase.FINDING_DEVICES):
            devices = jax.devices()
        return Devices(
            devices[0].platform, jax.process_index(), jax.process_count(), jax.local_device_count(), len(devices)
        )

    def start_in_child(self, when_imported: ImportHook) -> None:
        """A host has one JAX process, and that is the script's own."""

    def launch(self, function: Callable[..., None], *args: Any) -> None:
        function(*args)

    def _join(self, jax: ModuleType) -> None:
        """Starts no backend, so a script's XLA_FLAGS and jax.config calls still take effect."""
        if not self._config.isolated:
            self._meet_other_hosts(jax)
        # Code written for a pod calls this itself, and a second call would raise.
        jax.distributed.initialize = lambda *args, **kwargs: None
        jax.monitoring.register_scalar_listener(self._compile_began)
        jax.monitoring.register_event_duration_secs_listener(self._compile_ended)

    def _meet_other_hosts(self, jax: ModuleType) -> None:
        config = self._config
        with self._phases.phase(Phase.JOINING):
            await_coordinator(config)
            jax.distributed.initialize(
                coordinator_address=host_and_port(config.coordinator),
                coordinator_bind_address=host_and_port(config.coordinator),
                num_processes=config.num_hosts,
                process_id=config.process_id,
                cluster_detection_method="deactivate",
                initialization_timeout=_NEVER_S,
                heartbeat_timeout_seconds=_NEVER_S,
                shutdown_timeout_seconds=_NEVER_S,
            )
        if config.emulated:
            from tpu_ray.frameworks.jax.emulated import link_hosts_at

            link_hosts_at(config.address)

    def _compile_began(self, event: str, value: float, **details: Any) -> None:
        if event.startswith(_COMPILE_EVENTS):
            self._phases.enter(Phase.COMPILING)

    def _compile_ended(self, event: str, duration_s: float, **details: Any) -> None:
        if event.startswith(_COMPILE_EVENTS):
            self._phases.leave(Phase.COMPILING)

    def process_index(self) -> int:
        import jax

        return jax.process_index()

    def wait_for_devices(self) -> None:
        import jax

        jax.block_until_ready(jax.live_arrays())

    def sum_over_devices(self, value: int) -> int:
        from tpu_ray.frameworks.jax.devices import sum_over_devices

        return sum_over_devices(value)

    def expects_sigterm(self) -> bool:
        # These ask JAX's own handler, which swallows the signal.
        return any(name in sys.modules for name in ("orbax.checkpoint", "jax.experimental.multihost_utils"))

    def awaits_peers(self, is_idle: bool) -> bool | None:
        return self._pending.has_queued_work() if is_idle else self._pending.spans_hosts()

    def has_started_devices(self) -> bool:
        bridge = sys.modules.get("jax._src.xla_bridge")
        return bool(bridge and bridge.backends_are_initialized())

    def device_memory(self) -> list[DeviceMemory]:
        from tpu_ray.frameworks.jax import devices, emulated

        if self._config.emulated:
            return emulated.device_memory(self._config, self._peaks)
        return devices.device_memory(self._config.rank)

    @contextmanager
    def hold_pattern(self, num_bytes: int) -> Iterator[list[str]]:
        from tpu_ray.frameworks.jax.devices import hold_pattern

        with hold_pattern(num_bytes) as faulty:
            yield faulty

    @contextmanager
    def trace(self, folder: Path) -> Iterator[Callable[[int], AbstractContextManager[object]]]:
        import jax

        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # Recording every Python call would slow the very steps that are timed.
        with jax.profiler.trace(folder, profiler_options=options):
            yield lambda step: jax.profiler.StepTraceAnnotation("train", step_num=step)

    def engine(self, workload: "Workload", *, seed: int, batch_size: int, layout: Layout) -> Engine:
        import jax

        from tpu_ray.frameworks.jax.emulated import devices_by_slice
        from tpu_ray.frameworks.jax.engine import JaxEngine

        devices = devices_by_slice(self._config) if self._config.emulated else jax.devices()
        return JaxEngine(workload, layout, devices, seed=seed, batch_size=batch_size)
