"""Runs a plain PyTorch workload on the whole slice."""

import pickle
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch
import torch.distributed as dist
import torch_xla
import torch_xla.distributed.spmd as xs
from torch.optim import Optimizer

from tpu_ray.core.errors import InputError
from tpu_ray.core.messages import Phase
from tpu_ray.frameworks.batches import describe_batch, map_arrays
from tpu_ray.frameworks.checkpointer import is_hyperparameter
from tpu_ray.frameworks.partitioning import place_arrays
from tpu_ray.frameworks.protocol import Phases, Pieces, Shard, TakenWeights
from tpu_ray.frameworks.stored import StoredArrays
from tpu_ray.frameworks.torch_xla import shards, stepping
from tpu_ray.frameworks.torch_xla.checkpoint import STEPS_TAKEN, TorchCheckpointer
from tpu_ray.frameworks.torch_xla.checksums import MODULUS, as_tensor, checksum, is_finite
from tpu_ray.frameworks.torch_xla.device_checksums import check_on_devices
from tpu_ray.frameworks.torch_xla.exporting import lent_on_cpu, without_process_group
from tpu_ray.frameworks.torch_xla.hyperparameters import reset_hyperparameters
from tpu_ray.frameworks.torch_xla.mesh import SliceMesh
from tpu_ray.frameworks.torch_xla.scalars import settings_as_inputs
from tpu_ray.frameworks.torch_xla.state import (
    Contents,
    HostCopy,
    State,
    asked_specs,
    optimizers,
    prime,
    replace_data,
    require_state,
)
from tpu_ray.frameworks.torch_xla.training_mesh import TrainingMesh
from tpu_ray.frameworks.torch_xla.weights import take_weights
from tpu_ray.slices.layout import Layout, PlacedArray
from tpu_ray.workload import Workload, optional_method

_SOURCE_LINES = re.compile(r", metadata=\{[^}]*\}")


def _as_bytes(tensor: torch.Tensor) -> np.ndarray:
    """A view, if the tensor is contiguous."""
    flat = tensor.detach().contiguous().reshape(-1)
    return flat.view(torch.uint8).numpy() if flat.numel() else np.empty(0, np.uint8)


class TorchEngine:
    """The `Engine` for torch_xla: modules and optimizers on a mesh, stepped lazily."""

    def __init__(
        self, workload: Workload, slice_mesh: SliceMesh, layout: Layout, *, seed: int, batch_size: int, phases: Phases
    ) -> None:
        self._workload, self._slice_mesh, self._seed, self._phases = workload, slice_mesh, seed, phases
        self._mesh = TrainingMesh(slice_mesh, layout)
        self.rows = self._mesh.rows(batch_size)
        xs.set_global_mesh(self._mesh.mesh)
        self._rank = dist.get_rank() if dist.is_initialized() else 0
        self._compiled: set[tuple[str, str]] = set()
        self._checkpointer = TorchCheckpointer()
        self._state: State = {}
        self._is_fresh = False
        self._non_finite: list[str] = []
        self._placed: dict[str, PlacedArray] = {}
        self._unfilled: set[str] = set()
        """The tensors that `init` left on the meta device."""
        self._build()

    @property
    def state(self) -> Any:
        return self._state

    def placed_arrays(self) -> list[PlacedArray]:
        return list(self._placed.values())

    def constant_bytes(self) -> int:
        """`init` is not traced."""
        return 0

    def program(self, kind: str, batch: Any) -> str:
        with self._undone(kind):
            metrics = self._trace(kind, batch, joined=False)
            outputs = [tensor for tensor in self._contents().tensors.values() if tensor.device.type == "xla"]
            text = torch_xla._XLAC._get_xla_tensors_hlo(metrics.tensors + (outputs if kind == "step" else []))
            del metrics
        return _SOURCE_LINES.sub("", text)

    def cache_key(self, kind: str, batch: Any) -> None:
        """See `export_compiled`."""

    def cache_entry(self) -> None:
        pass

    def compile(self, kind: str, batch: Any, cached: bytes | None = None) -> int | None:
        """torch_xla compiles what it is about to run, so this runs the step and takes it back."""
        with self._undone(kind):
            self._run(kind, batch)()
        self._compiled.add((kind, describe_batch(batch)))
        return None

    def has_compiled(self, kind: str, batch: Any) -> bool:
        return (kind, describe_batch(batch)) in self._compiled

    def export_compiled(self) -> bytes:
        """Nothing: on the CPU, the only place where we can try it, torch_xla can't load what it has cached."""
        return b""

    def import_compiled(self, exported: bytes) -> None:
        pass

    def initialize(self) -> None:
        if not self._is_fresh:
            with self._phases.phase(Phase.LOADING):
                self._build()

    def warm_start(self) -> bool:
        if warm_start := optional_method(self._workload, "warm_start"):
            self._is_fresh, state = False, dict(self._state)
            steps, before = state.pop(STEPS_TAKEN), self._contents().tensors
            shardings = {name: shards.sharding_of(tensor) for name, tensor in before.items()}
            with torch.no_grad():
                self._state = require_state(warm_start(state), "warm_start") | {STEPS_TAKEN: steps}
            shards.settle()
            after = self._contents().tensors
            for name in sorted({*before, *after}):
                old, new = before.get(name), after.get(name)
                if old is None or new is None or old.shape != new.shape or (old.requires_grad and old is not new):
                    raise InputError(f"warm_start must fill the state in place, but has replaced or dropped {name}.")
                if name in self._placed and (shards.sharding_of(new), new.dtype) != (shardings[name], old.dtype):
                    replace_data(new, new.detach().cpu().to(old.dtype))
                    self._mesh.place(new, self._placed[name].spec)
        self._require_filled()
        return warm_start is not None

    def take_weights(self, stored: StoredArrays) -> TakenWeights:
        self._is_fresh, taken = False, take_weights(stored, self._state)
        self._require_filled()
        return taken

    def dispatch(self, kind: str, batch: Any) -> Callable[[], dict[str, float]]:
        self._is_fresh &= kind != "step"
        return self._run(kind, batch)

    def checksums(self) -> dict[str, int]:
        checks, tensors = self._check(self._arrays()), self._contents().tensors.keys() - self._unfilled
        self._non_finite = [name for name, (_, finite) in checks.items() if name in tensors and not finite]
        return {name: total for name, (total, _) in checks.items()}

    def non_finite(self) -> list[str]:
        return self._non_finite

    def reset_hyperparameters(self) -> None:
        tensors = self._contents().tensors
        for name, copy in self._initial_scalars.items():
            shards.fill(tensors[name], copy)
        reset_hyperparameters(self._state, self._initial_values)

    def pieces(self, name: str) -> Pieces:
        shards.settle()
        copy = shards.copy_to_host(self._arrays()[name]).first_copies()
        if self._rank and not self._is_shared_out(copy):
            return Pieces(copy.shape, [])
        # NumPy has no bfloat16 or float8, and float32 holds them exactly.
        narrow = copy.dtype.is_floating_point and copy.dtype not in (torch.float16, torch.float64)
        return Pieces(copy.shape, [(at, (part.float() if narrow else part).numpy()) for at, part in copy.indexed()])

    def export(self, folder: Path | None) -> None:
        shards.settle()
        state = {name: item for name, item in self._state.items() if not isinstance(item, Optimizer)}
        del state[STEPS_TAKEN]
        contents = Contents(state)
        copies = {name: shards.copy_to_host(tensor) for name, tensor in contents.tensors.items()}
        wholes = {name: self._gather(copy) for name, copy in copies.items()}
        if folder:
            with without_process_group(), lent_on_cpu(state, wholes):
                self._workload.export(dict(state), folder)  # type: ignore[attr-defined]

    def shards(self) -> list[Shard]:
        return [shard for name, copy in self._room().items() for shard in copy.shards(name)]

    def copy_shards(self) -> tuple[dict[Shard, np.ndarray], bytes]:
        copies, values = self._copy_to_host()
        parts = {shard: part for name, copy in copies.items() for shard, part in copy.shards(name).items()}
        return {shard: _as_bytes(part) for shard, part in parts.items()}, cloudpickle.dumps(values)

    def load_shards(self, read: Callable[[Shard], np.ndarray], values: bytes) -> None:
        copies = self._room()
        for name, copy in copies.items():
            for shard, part in copy.shards(name).items():
                _as_bytes(part)[:] = read(shard)
        self._is_fresh, self._unfilled = False, set()
        self._fill(copies, pickle.loads(values))

    def start_save(self, location: str) -> None:
        self._checkpointer.wait()
        self._checkpointer.start_save(location, *self._copy_to_host())

    def saving(self) -> bool:
        return self._checkpointer.saving()

    def wait_for_save(self) -> None:
        self._checkpointer.wait()

    def restore(self, location: str) -> None:
        copies = self._room()
        values = self._checkpointer.restore(location, copies)
        self._is_fresh, self._unfilled = False, set()
        self._fill(copies, values)

    def _build(self) -> None:
        self._state, self._placed = {}, {}
        torch.manual_seed(self._seed)
        state = require_state(self._workload.init(self._seed), "init")
        asked, self._state = asked_specs(self._workload, state), state | {STEPS_TAKEN: 0}
        contents = self._contents()
        self._unfilled = {name for name, tensor in contents.tensors.items() if tensor.is_meta}
        self._place(asked, complete=False)
        contents.set_values(contents.values)
        for optimizer in optimizers(self._state):
            prime(optimizer)
        self._place(asked, complete=True)
        shards.settle()
        contents = self._contents()
        self._initial_values = contents.values
        self._initial_scalars = {
            name: shards.copy_to_host(tensor)
            for name, tensor in contents.tensors.items()
            if is_hyperparameter(name) and not tensor.ndim and not tensor.requires_grad
        }
        self._is_fresh = True

    def _place(self, asked: dict[str, Any], *, complete: bool) -> None:
        contents = self._contents()
        for array in place_arrays(contents.arrays(), asked, self._mesh.layout, complete=complete):
            if array.name not in self._placed:
                self._placed[array.name] = array
                self._mesh.place(contents.tensors[array.name], array.spec)

    def _check(self, tensors: dict[str, torch.Tensor]) -> dict[str, tuple[int, bool]]:
        """Each one's checksum, and whether it is finite. Those that the devices can't sum come here one by one."""
        shards.settle()
        checks, split = check_on_devices(tensors), []
        for name in [name for name in tensors if name not in checks]:
            copy = shards.copy_to_host(tensors[name])
            checks[name] = checksum(copy.first_copies()), is_finite(copy)
            split += [name] * self._is_shared_out(copy)
        if split:
            totals = torch.tensor([checks[name][0] for name in split])
            dist.all_reduce(totals)
            checks |= {name: (int(total) % MODULUS, checks[name][1]) for name, total in zip(split, totals, strict=True)}
        return {name: checks[name] for name in tensors}

    def _require_filled(self) -> None:
        tensors, unfilled, self._unfilled = self._contents().tensors, self._unfilled, set()
        checks = self._check({name: tensors[name] for name in sorted(unfilled)})
        if missing := [name for name, (_, finite) in checks.items() if not finite]:
            raise InputError(f"`init` left {missing[0]} on the meta device, and no warm_start has given it values.")

    def _run(self, kind: str, batch: Any) -> Callable[[], dict[str, float]]:
        slice_mesh = self._slice_mesh
        metrics = self._trace(kind, batch, joined=True)
        if slice_mesh.spans_slice:
            torch_xla.sync()
            return metrics.read
        slice_mesh.average(stepping.running_statistics(self._state) if kind == "step" else [])
        torch_xla.sync()
        across = metrics.read_across(slice_mesh)
        return lambda: across

    def _trace(self, kind: str, batch: Any, *, joined: bool) -> stepping.Metrics:
        """Unless `joined`, no other host is waited for, and nothing runs but what the workload itself reads."""
        slice_mesh, state = self._slice_mesh, dict(self._state)
        steps = state.pop(STEPS_TAKEN)
        stepping.seed_step(slice_mesh, self._seed, steps, stream=int(kind != "step"))
        tensors = map_arrays(self._mesh.shard_batch, batch)
        if kind != "step":
            with stepping.evaluating(state):
                return stepping.Metrics(self._workload.evaluate(state, tensors))  # type: ignore[attr-defined]
        trained = [tensor for tensor in Contents(state).tensors.values() if tensor.is_leaf and tensor.requires_grad]

        def average_gradients() -> None:
            slice_mesh.average([tensor.grad for tensor in trained if tensor.grad is not None])

        averaging = stepping.after_each_backward(average_gradients)
        with settings_as_inputs(state), averaging if joined and not slice_mesh.spans_slice else nullcontext():
            result = self._workload.step(state, tensors)
        # No checkpoint has them, and keeping them would make them outputs of the program.
        for tensor in trained:
            tensor.grad = None
        is_pair = isinstance(result, tuple) and len(result) == 2
        if not is_pair or not isinstance(result[1], Mapping) or "loss" not in result[1]:
            raise TypeError("A workload's step must return (state, metrics), with 'loss' among the metrics.")
        self._state = require_state(result[0], "step") | {STEPS_TAKEN: steps + 1}
        # Left to choose, the compiler may shard a new tensor unlike the one that it replaces.
        for name, tensor in self._contents().tensors.items():
            if tensor.device.type == "xla" and not shards.sharding_of(tensor):
                placed, shape = self._placed.get(name), tuple(tensor.shape)
                is_alike = placed and placed.shape == shape
                self._mesh.place(tensor, placed.spec if placed and is_alike else self._mesh.layout.default_spec(shape))
        return stepping.Metrics(result[1])

    @contextmanager
    def _undone(self, kind: str) -> Iterator[None]:
        """From a copy on the host: the devices may have no room for a second state."""
        if kind != "step":
            yield
            return
        copies, values = self._copy_to_host()
        yield
        after = self._contents()
        if changed := sorted({*copies, *values} ^ {*after.tensors, *after.values}):
            raise TypeError(f"step added or dropped {', '.join(changed)}. It must return the state that init made.")
        self._fill(copies, values)

    def _contents(self) -> Contents:
        return Contents(self._state)

    def _arrays(self) -> dict[str, torch.Tensor]:
        contents = self._contents()
        return contents.tensors | {name: as_tensor(value) for name, value in contents.values.items()}

    def _room(self) -> dict[str, HostCopy]:
        shards.settle()
        return {name: shards.room_for(tensor) for name, tensor in self._contents().tensors.items()}

    def _copy_to_host(self) -> tuple[dict[str, HostCopy], dict[str, Any]]:
        shards.settle()
        contents = self._contents()
        return {name: shards.copy_to_host(tensor) for name, tensor in contents.tensors.items()}, contents.values

    def _fill(self, copies: dict[str, HostCopy], values: dict[str, Any]) -> None:
        contents = self._contents()
        for name, tensor in contents.tensors.items():
            shards.fill(tensor, copies.pop(name))
        contents.set_values(values)

    def _is_shared_out(self, copy: HostCopy) -> bool:
        return copy.is_split and self._slice_mesh.hosts_in_mesh > 1

    def _gather(self, copy: HostCopy) -> torch.Tensor:
        """The whole tensor, on every host."""
        copy = copy.first_copies()
        copies = [copy] * (self._slice_mesh.hosts if self._is_shared_out(copy) else 1)
        if len(copies) > 1:
            dist.all_gather_object(copies, copy)
        return shards.join(copies)
