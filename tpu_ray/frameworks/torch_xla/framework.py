"""Starts torch_xla on one host of a slice."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar

from tpu_ray.core.messages import DeviceMemory, Devices, Phase
from tpu_ray.frameworks.protocol import Engine, ImportHook, Launch, Phases
from tpu_ray.frameworks.torch_xla.scripts import ScriptWatch, devices_started
from tpu_ray.frameworks.torch_xla.tensors import without_torch
from tpu_ray.frameworks.torch_xla.topology import Inherited

if TYPE_CHECKING:
    from tpu_ray.frameworks.torch_xla.mesh import Link
    from tpu_ray.workload import Workload


class TorchXla:
    modules: ClassVar[tuple[str, ...]] = ("torch_xla", "tpu_ray.frameworks.torch_xla.devices")
    training_modules: ClassVar[tuple[str, ...]] = ("tpu_ray.frameworks.torch_xla.engine",)
    scripts_start_children: ClassVar[bool] = True
    emulated_script_note: ClassVar[str | None] = (
        "In the emulator, torch_xla hosts are not linked: each sees only its own devices, and its collectives stay "
        "within it. On a TPU they span the slice."
    )
    _is_on_host: ClassVar[bool] = False

    def __init__(self, launch: Launch, phases: Phases) -> None:
        self._launch = launch
        self._phases = phases
        self._peaks: dict[int, int] = {}
        self._link: Link
        TorchXla._is_on_host = True

    @staticmethod
    def variables(launch: Launch) -> dict[str, str]:
        if launch.emulated:
            return {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": str(launch.shape.devices_per_host)}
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
            from tpu_ray.frameworks.torch_xla.group import join_hosts
            from tpu_ray.frameworks.torch_xla.mesh import Link
        # An isolated host leaves the default process group to the user, for whatever its stages send each other.
        if not self._launch.isolated:
            with self._phases.phase(Phase.JOINING):
                join_hosts(self._launch)
        # A second rendezvous, inside libtpu.
        with self._phases.phase(Phase.FINDING_DEVICES):
            link = self._link = Link(self._launch.emulated)
        watch_compiles(self._phases)
        hosts = link.hosts_in_mesh if link.spans_slice else link.hosts
        local = xr.addressable_runtime_device_count()
        return Devices(xr.device_type().lower(), self.process_index(), hosts, local, link.num_devices)

    def start_on_import(self, when_imported: ImportHook) -> None:
        """The hosts need no help to meet: libtpu sees to that when the script first uses a device."""
        inherited = Inherited(self._launch)
        inherited.clear_for_script()
        ScriptWatch(self._launch, self._phases, inherited.clear_for_launch).install(when_imported)

    def start_in_child(self, when_imported: ImportHook) -> None:
        ScriptWatch(self._launch, self._phases, lambda: None).install(when_imported)

    def process_index(self) -> int:
        # Asking torch_xla would start the devices, which a script that goes on to `launch` must not do.
        if self._launch.emulated or not devices_started():
            return self._launch.process_id
        import torch_xla.runtime as xr

        return int(xr.process_index())

    def wait_for_devices(self) -> None:
        from torch_xla.core.xla_model import wait_device_ops

        wait_device_ops()

    def sum_over_devices(self, value: int) -> int:
        from tpu_ray.frameworks.torch_xla.devices import sum_over_devices

        return sum_over_devices(self._link, value)

    def has_started_devices(self) -> bool:
        return devices_started()

    def device_memory(self) -> list[DeviceMemory]:
        from tpu_ray.frameworks.torch_xla.memory import emulated_memory, real_memory

        return emulated_memory(self._launch, self._peaks) if self._launch.emulated else real_memory(self._launch)

    def hold_pattern(self, num_bytes: int) -> AbstractContextManager[list[str]]:
        from tpu_ray.frameworks.torch_xla.devices import hold_pattern

        return hold_pattern(self._link, num_bytes)

    def engine(self, workload: "Workload", *, seed: int, batch_size: int, sharded: bool) -> Engine:
        from tpu_ray.frameworks.torch_xla.engine import TorchEngine

        return TorchEngine(workload, self._link, seed=seed, batch_size=batch_size, sharded=sharded, phases=self._phases)
