"""Starts torch_xla on one host of a slice."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, ClassVar

from tpu_ray.diagnosis.agreement import Devices
from tpu_ray.diagnosis.evidence import Phase
from tpu_ray.diagnosis.memory import DeviceMemory
from tpu_ray.frameworks.protocol import Engine, ImportHook, Launch, Phases

if TYPE_CHECKING:
    from tpu_ray.frameworks.torch_xla.link import Link
    from tpu_ray.workload import Workload


class TorchXla:
    modules: ClassVar[tuple[str, ...]] = ("torch_xla", "tpu_ray.frameworks.torch_xla.link")
    training_modules: ClassVar[tuple[str, ...]] = ("tpu_ray.frameworks.torch_xla.engine",)

    def __init__(self, launch: Launch, phases: Phases) -> None:
        self._launch = launch
        self._phases = phases
        self._link: Link

    @staticmethod
    def variables(launch: Launch) -> dict[str, str]:
        if launch.emulated:
            return {"PJRT_DEVICE": "CPU", "CPU_NUM_DEVICES": str(launch.shape.devices_per_host)}
        # Naming the TPU makes a missing libtpu an error, where torch_xla would otherwise fall back to the CPU.
        return {"PJRT_DEVICE": "TPU"}

    @staticmethod
    def portable(value: Any) -> Any:
        torch = sys.modules["torch"]
        return value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else value

    def start(self) -> Devices:
        with self._phases.phase(Phase.IMPORTING):
            import torch_xla.runtime as xr

            from tpu_ray.frameworks.torch_xla.group import join_hosts
            from tpu_ray.frameworks.torch_xla.link import Link
        with self._phases.phase(Phase.JOINING):
            join_hosts(self._launch)
        # A second rendezvous, inside libtpu.
        with self._phases.phase(Phase.FINDING_DEVICES):
            link = self._link = Link()
        local = xr.addressable_runtime_device_count()
        return Devices(xr.device_type().lower(), self.process_index(), link.hosts, local, link.num_devices)

    def start_on_import(self, when_imported: ImportHook) -> None:
        raise NotImplementedError

    def process_index(self) -> int:
        if self._launch.emulated:
            return self._launch.process_id
        import torch_xla.runtime as xr

        return int(xr.process_index())

    def sum_over_devices(self, value: int) -> int:
        import numpy as np
        import torch_xla.runtime as xr

        values = self._link.spread(np.full(xr.addressable_runtime_device_count(), value, np.int32))
        return self._link.total(int(values.sum()))

    def device_memory(self) -> list[DeviceMemory]:
        import torch_xla.runtime as xr

        launch = self._launch
        count = xr.addressable_runtime_device_count()
        return [DeviceMemory(launch.rank, f"cpu:{i}", None, None, None, launch.emulated) for i in range(count)]

    @contextmanager
    def hold_pattern(self, num_bytes: int) -> Iterator[list[str]]:
        yield []

    def engine(self, workload: "Workload", *, seed: int, batch_size: int, sharded: bool) -> Engine:
        from tpu_ray.frameworks.torch_xla.engine import TorchEngine

        return TorchEngine(workload, self._link, seed=seed, batch_size=batch_size, sharded=sharded, phases=self._phases)
