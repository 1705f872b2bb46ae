"""A state's tensors and values, written by all hosts together with torch.distributed.checkpoint.

The planners are our own: they work on copies that have left the devices, so training goes on meanwhile.
"""

import pickle
import warnings
from collections.abc import Mapping, Sequence
from datetime import timedelta
from functools import partial
from typing import Any

import cloudpickle
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import LoadPlan, ReadItem, SavePlan, TensorWriteData, WriteItem, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list
from torch.utils._pytree import tree_map_only

from tpu_ray.core.errors import newer_format
from tpu_ray.core.files import Folder, cloud_options, is_remote
from tpu_ray.frameworks.checkpointer import (
    SAVE_TIMEOUT_S,
    BackgroundSave,
    array_kind,
    failure_for_others,
    require_same_arrays,
)
from tpu_ray.frameworks.protocol import Box, SaveFailedElsewhere
from tpu_ray.frameworks.stored import StoredArray
from tpu_ray.frameworks.torch_xla.state import Contents, HostCopy, TensorAt, optimizers, prime
from tpu_ray.frameworks.torch_xla.tensors import to_numpy

FORMAT_VERSION = 1

_VERSION, _VALUES = "/version", "/values"
STEPS_TAKEN = "_steps_taken"
"""The engine's own entry beside the workload's. It seeds each step."""

# What torch.distributed.checkpoint says about itself on every save.
warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)|TypedStorage is deprecated")


class TorchCheckpointer(BackgroundSave):
    """Every host makes the same calls."""

    def __init__(self) -> None:
        # A group of its own, since saves run beside the steps.
        self._group = dist.new_group(timeout=timedelta(seconds=SAVE_TIMEOUT_S)) if dist.is_initialized() else None
        super().__init__()

    def start_save(self, location: str, tensors: Mapping[str, HostCopy], values: Mapping[str, Any]) -> None:
        """No host writes before all have made this call."""
        self.wait()
        pickled = torch.frombuffer(bytearray(cloudpickle.dumps(dict(values))), dtype=torch.uint8)
        own = {_VERSION: HostCopy.of_whole(torch.tensor(FORMAT_VERSION))}
        if not self._group or dist.get_rank() == 0:  # Pickles of equal values can differ in length.
            own[_VALUES] = HostCopy.of_whole(pickled)
        self._in_background(self._save, Folder(location).location, {**tensors, **own})

    def restore(self, location: str, into: Mapping[str, HostCopy]) -> dict[str, Any]:
        """Fills `into` and returns the values. Each host reads what its devices need, and waits for no other."""
        location = Folder(location).location
        saved = _contents(location)
        _require_same_tensors(location, saved, into)
        return _load_with_values(location, saved, into)

    def _save(self, location: str, tensors: dict[str, HostCopy]) -> None:
        try:
            if self._group:
                dist.barrier(self._group)
            writer = _BucketWriter(location) if is_remote(location) else dcp.FileSystemWriter(location)
            planner = _SavePlanner(tensors)
            dcp.save({}, storage_writer=writer, planner=planner, process_group=self._group, no_dist=not self._group)
        except CheckpointException as failed:
            errors = {rank: error for rank, (error, _) in failed.failures.items()}
            secondary = SaveFailedElsewhere(failure_for_others(errors[min(errors)]))
            self._error = errors.get(dist.get_rank() if self._group else 0, secondary)
        except Exception as error:
            self._error = error


def stored_arrays(location: str) -> dict[str, StoredArray]:
    def read(name: str, entry: Any, boxes: Sequence[Box]) -> list[Any]:
        dtype, starts = entry.properties.dtype, [tuple(start for start, _ in box) for box in boxes]
        parts = [torch.empty([stop - start for start, stop in box], dtype=dtype) for box in boxes]
        _load(location, {name: HostCopy(tuple(entry.size), dtype, dict(zip(starts, parts, strict=True)))})
        return list(map(to_numpy, parts))

    saved = {name: entry for name, entry in _contents(location).items() if name not in (_VERSION, _VALUES)}
    return {name: StoredArray(tuple(entry.size), partial(read, name, entry)) for name, entry in saved.items()}


def read_state(location: str, like: Any = None) -> Any:
    """A module becomes its `state_dict`, in NumPy. `like`, a state or some entries of one, is filled in place."""
    saved = _contents(location)
    if like is not None:
        for optimizer in optimizers(like):
            prime(optimizer)
        contents = Contents(like)
        into = {name: HostCopy.of_whole(tensor.detach()) for name, tensor in contents.tensors.items()}
        _require_same_tensors(location, {name: saved[name] for name in into.keys() & saved.keys()}, into)
        values = _load_with_values(location, saved, into)
        contents.set_values({name: values[name] for name in contents.values})
        return like
    tensors = {name: torch.empty(own.size, dtype=own.properties.dtype) for name, own in saved.items() if name[0] != "/"}
    values = _load_with_values(location, saved, {name: HostCopy.of_whole(own) for name, own in tensors.items()})
    state = tree_map_only(TensorAt, lambda at: to_numpy(tensors[at.name]), values)
    for name, tensor in tensors.items():
        key, _, part = name.partition("/")
        if key not in values:
            state[key] = {**state.get(key, {}), part: to_numpy(tensor)} if part else to_numpy(tensor)
    return {key: value for key, value in state.items() if key != STEPS_TAKEN}


class _BucketWriter(FsspecWriter):
    """Writes a checkpoint's files to Cloud Storage."""

    def __init__(self, location: str) -> None:
        super().__init__(location, sync_files=False, **cloud_options())
        # A bucket has no folders, and gcsfs would try to create the bucket itself.
        self.fs.mkdir = lambda path: None  # type: ignore[method-assign]

    def write_data(self, plan: SavePlan, planner: Any) -> Any:
        try:
            return super().write_data(plan, planner)
        except Exception as error:  # It is sent to the other hosts, and some of gcsfs's errors can't be unpickled.
            raise OSError(f"{self.path}: {error}") from error


class _SavePlanner(dcp.DefaultSavePlanner):
    """The default global plan has each part that several hosts hold written by one of them."""

    def __init__(self, tensors: Mapping[str, HostCopy]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._tensors = tensors

    def create_local_plan(self) -> SavePlan:
        items = [
            WriteItem(
                MetadataIndex(name, chunk.offsets),
                WriteItemType.SHARD,
                tensor_data=TensorWriteData(chunk, TensorProperties(copy.dtype), torch.Size(copy.shape)),
            )
            for name, copy in self._tensors.items()
            for chunk in _chunks(copy)
        ]
        self.plan = SavePlan(items)
        return self.plan

    def resolve_data(self, write_item: WriteItem) -> torch.Tensor:
        return _part(self._tensors, write_item.index)


class _LoadPlanner(dcp.DefaultLoadPlanner):
    """Reads just the parts of each tensor that this host needs."""

    def __init__(self, tensors: Mapping[str, HostCopy]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._tensors = tensors

    def create_local_plan(self) -> LoadPlan:
        assert self.metadata is not None
        saved: dict[str, Any] = self.metadata.state_dict_metadata
        items: list[ReadItem] = []
        for name, copy in self._tensors.items():
            items += create_read_items_for_chunk_list(name, saved[name], _chunks(copy))
        return LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> torch.Tensor:
        return _part(self._tensors, index)


def _chunks(copy: HostCopy) -> list[ChunkStorageMetadata]:
    return [ChunkStorageMetadata(torch.Size(offsets), part.shape) for offsets, part in copy.parts.items()]


def _part(tensors: Mapping[str, HostCopy], index: MetadataIndex) -> torch.Tensor:
    return tensors[index.fqn].parts[tuple(index.offset or ())]


def _reader(location: str) -> dcp.FileSystemReader:
    return FsspecReader(location, **cloud_options()) if is_remote(location) else dcp.FileSystemReader(location)


def _load(location: str, into: Mapping[str, HostCopy]) -> None:
    try:
        dcp.load({}, storage_reader=_reader(location), planner=_LoadPlanner(into), no_dist=True)
    except CheckpointException as failed:  # Which `except Exception` would miss.
        raise failed.failures[0][0] from None


def _contents(location: str) -> dict[str, Any]:
    version = torch.tensor(0)
    _load(location, {_VERSION: HostCopy.of_whole(version)})
    if version > FORMAT_VERSION:
        raise newer_format(location, int(version), FORMAT_VERSION)
    return dict(_reader(location).read_metadata().state_dict_metadata)


def _load_with_values(location: str, saved: Mapping[str, Any], into: Mapping[str, HostCopy]) -> dict[str, Any]:
    pickled = torch.empty(saved[_VALUES].size, dtype=torch.uint8)
    _load(location, {**into, _VALUES: HostCopy.of_whole(pickled)})
    return dict(pickle.loads(pickled.numpy().tobytes()))


def _require_same_tensors(location: str, saved: Mapping[str, Any], wanted: Mapping[str, HostCopy]) -> None:
    tensors = saved.keys() - {_VERSION, _VALUES}
    there = {name: array_kind(saved[name].properties.dtype, saved[name].size) for name in tensors}
    require_same_arrays(location, there, {name: array_kind(own.dtype, own.shape) for name, own in wanted.items()})
