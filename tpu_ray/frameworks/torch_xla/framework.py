"""Starts torch_xla on one host of a slice."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from tpu_ray.core.messages import DeviceMemory, Devices, Phase
from tpu_ray.frameworks.protocol import Engine, ImportHook, Phases, RuntimeConfig
from tpu_ray.frameworks.torch_xla.scripts import ScriptWatch, devices_started
from tpu_ray.frameworks.torch_xla.tensors import without_torch
from tpu_ray.frameworks.torch_xla.topology import Inherited
from tpu_ray.slices.layout import Layout

if TYPE_CHECKING:
    from tpu_ray.frameworks.torch_xla.mesh import SliceMesh
    from tpu_ray.workload import Workload


def _without_index(index: int, function: Callable[..., None], *args: Any) -> None:
    function(*args)


class TorchXla:
    """The `Framework` for torch_xla."""

    modules: ClassVar[tuple[str, ...]] = ("torch_xla", "tpu_ray.frameworks.torch_xla.devices")
    training_modules: ClassVar[tuple[str, ...]] = ("tpu_ray.frameworks.torch_xla.engine",)
    scripts_start_children: ClassVar[bool] = True
    emulated_script_note: ClassVar[str | None] = (
        "In the emulator, torch_xla hosts are not linked except under `launch`: otherwise each sees only its own "
        "devices, and its collectives stay within it. On a TPU they span the slice."
    )
    _is_on_host: ClassVar[bool] = False

    def __init__(self, config: RuntimeConfig, phases: Phases) -> None:
        self._config = config
        self._phases = phases
        self._peaks: dict[int, int] = {}
        self._slice_mesh: SliceMesh
        TorchXla._is_on_host = True

    @staticmethod
    def variables(config: RuntimeConfig) -> dict[str, str]:
        if config.emulated:
            return {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": str(config.shape.devices_per_host)}
        # Naming the TPU makes a missing libtpu an error, where torch_xla would otherwise fall back to the CPU.
        return {"PJRT_DEVICE": "TPU"}

    @staticmethod
    def portable(value: Any) -> Any:
        # What the driver sends stays as it is: a model's parameters must arrive as tensors.
        return without_torch(value) if TorchXla._is_on_host else value

    def start(self) -> Devices:
        with self._phases.phase(Phase.IMPORTING):
            import torch_xla.runtime as xr

            from tpu_ray.frameworks.torch_xla.compiles import watch_compiles
            from tpu_ray.frameworks.torch_xla.endpoints import accept_bare_endpoints
            from tpu_ray.frameworks.torch_xla.group import join_hosts
            from tpu_ray.frameworks.torch_xla.mesh import SliceMesh
        accept_bare_endpoints()
        # An isolated host leaves the default process group to the user, for whatever its stages send each other.
        if not self._config.isolated:
            with self._phases.phase(Phase.JOINING):
                join_hosts(self._config)
        # A second rendezvous, inside libtpu.
        with self._phases.phase(Phase.FINDING_DEVICES):
            slice_mesh = self._slice_mesh = SliceMesh(self._config.emulated)
        watch_compiles(self._phases)
        hosts = slice_mesh.hosts_in_mesh if slice_mesh.spans_slice else slice_mesh.hosts
        local = xr.addressable_runtime_device_count()
        return Devices(xr.device_type().lower(), self.process_index(), hosts, local, slice_mesh.num_devices)

    def start_on_import(self, when_imported: ImportHook) -> None:
        """The hosts need no help to meet: libtpu sees to that when the script first uses a device."""
        inherited = Inherited(self._config)
        inherited.clear_for_script()
        ScriptWatch(self._config, self._phases, inherited.clear_for_launch).install(when_imported)

    def start_in_child(self, when_imported: ImportHook) -> None:
        ScriptWatch(self._config, self._phases, lambda: None).install(when_imported)

    def launch(self, function: Callable[..., None], *args: Any) -> None:
        import torch_xla

        torch_xla.launch(_without_index, (function, *args))

    def process_index(self) -> int:
        # Asking torch_xla would start the devices, which a script that goes on to `launch` must not do.
        if self._config.emulated or not devices_started():
            return self._config.process_id
        import torch_xla.runtime as xr

        return int(xr.process_index())

    def wait_for_devices(self) -> None:
        from torch_xla.core.xla_model import wait_device_ops

        wait_device_ops()

    def sum_over_devices(self, value: int) -> int:
        from tpu_ray.frameworks.torch_xla.devices import sum_over_devices

        return sum_over_devices(self._slice_mesh, value)

    def expects_sigterm(self) -> bool:
        return False

    def awaits_peers(self, is_idle: bool) -> bool | None:
        return None

    def has_started_devices(self) -> bool:
        return devices_started()

    def device_memory(self) -> list[DeviceMemory]:
        from tpu_ray.frameworks.torch_xla.memory import emulated_memory, real_memory

        return emulated_memory(self._config, self._peaks) if self._config.emulated else real_memory(self._config)

    def hold_pattern(self, num_bytes: int) -> AbstractContextManager[list[str]]:
        from tpu_ray.frameworks.torch_xla.devices import hold_pattern

        return hold_pattern(self._slice_mesh, num_bytes)

    @contextmanager
    def trace(self, folder: Path) -> Iterator[Callable[[int], AbstractContextManager[object]]]:
        import torch_xla
        from torch_xla.debug import profiler

        profiler.start_trace(folder)
        try:
            # Its own StepTrace would also cut the program there.
            yield lambda step: torch_xla._XLAC.profiler.TraceMe("train", step_num=step, _r=1)
        finally:
            profiler.stop_trace()

    def engine(self, workload: "Workload", *, seed: int, batch_size: int, layout: Layout) -> Engine:
        from tpu_ray.frameworks.torch_xla.engine import TorchEngine

        return TorchEngine(workload, self._slice_mesh, layout, seed=seed, batch_size=batch_size, phases=self._phases)
