"""Reads weights from outside a run: `read_checkpoint`, `load_weights`, and the source of `init_from`."""

import json
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from typing import Any
from urllib.parse import unquote

import numpy as np

from tpu_ray.checkpoint.store import CheckpointStore, DamagedCheckpoint
from tpu_ray.core.errors import InputError, newer_format
from tpu_ray.core.files import Folder, as_os_error, is_remote, locate, reason
from tpu_ray.frameworks.checkpointer import JAX_MANIFEST, manifest_arrays
from tpu_ray.frameworks.stored import (
    ORBAX_METADATA,
    StoredArray,
    StoredArrays,
    numpy_dtype,
    orbax_arrays,
    safetensors_arrays,
)

Location = str | os.PathLike[str]

_RUN = "run.json"
_NEWEST_VERSION = 1
"""Of a run folder's run.json."""


@dataclass(frozen=True)
class SavedState:
    """One whole checkpoint."""

    location: str
    """Of the framework's files."""
    step: int
    framework: str
    checksums: dict[str, int]

    def arrays(self) -> StoredArrays:
        if self.framework == "jax":
            return StoredArrays(
                self.location, {"/".join(path) or "state": own for path, own in _jax_arrays(self.location)}
            )
        return StoredArrays(self.location, _torch_module("checkpoint").stored_arrays(self.location))


def read_checkpoint(path: Location, *, step: int | None = None, like: Any = None) -> Any:
    """A run's state as nested dicts of NumPy arrays, or in the form of `like`. It needs no cluster and no device.

    `path` is a run folder or a checkpoint folder. Without `step`, the newest whole checkpoint is read.
    """
    saved = find_checkpoint(path, step)
    if saved.framework != "jax":
        return _torch_module("checkpoint").read_state(saved.location, like)
    if like is not None:
        return import_module("tpu_ray.frameworks.jax.weights").read_like(saved.arrays(), like)
    tree: dict[str, Any] = {}
    for names, array in _jax_arrays(saved.location):
        branch, (*parents, last) = tree, ("state", *names)
        for name in parents:
            branch = branch.setdefault(name, {})
        branch[last] = array.whole()
    return tree.get("state", {})


def load_weights(
    path: Location | StoredArrays,
    like: Any = None,
    *,
    rename: Mapping[str, str | None] | Callable[[str], str | None] | None = None,
) -> Any:
    """For `warm_start`: loads safetensors, an Orbax checkpoint or a run's, sharded as `like` is.

    `like` is a tree of JAX arrays, which is returned anew, or a PyTorch module, which is filled in place. `rename`
    takes a path in it, and gives the stored name, or None to leave that array alone. Without `like`, JAX gets every
    stored array by its name, split over the mesh.
    """
    stored = path if isinstance(path, StoredArrays) else open_weights(path)
    if like is None:
        if rename is not None or "jax" not in sys.modules or "torch_xla" in sys.modules:
            raise InputError("load_weights needs `like`, unless it is to give JAX every array under its stored name.")
        return import_module("tpu_ray.frameworks.jax.weights").load_all(stored)
    names = rename if callable(rename) else lambda name: (rename or {}).get(name, name)
    first = next(iter(like.values()), None) if isinstance(like, dict) else like
    torch = sys.modules.get("torch")
    if torch and isinstance(first, torch.nn.Module | torch.Tensor):
        return _torch_module("weights").load_into(stored, like, names)
    return import_module("tpu_ray.frameworks.jax.weights").load_into(stored, like, names)


def checkpoint_folder(path: Location) -> str:
    """For a run folder, where its checkpoints are. Any other path comes back as it is, but absolute."""
    folder = Folder(locate(path, "The checkpoint's path"))
    # An absolute path may be one that only the hosts see.
    if not (os.path.isabs(path) or is_remote(folder.location) or os.path.exists(folder.location)):
        raise InputError(f"There is no checkpoint in {folder.location}, since there is no such folder.")
    with _as_input_error(folder.location):
        run = json.loads(folder.read(_RUN)) if folder.exists(_RUN) else {}
    if "checkpoint_dir" not in run:
        return folder.location
    if run["version"] > _NEWEST_VERSION:
        raise newer_format(folder.path(_RUN), run["version"], _NEWEST_VERSION)
    if (theirs := run["checkpoint_dir"]) is None:
        raise InputError(f"The run in {folder.location} kept no checkpoints. Its weights are in weights.npz there.")
    return str(theirs) if is_remote(theirs) else os.path.join(folder.location, theirs)


def find_checkpoint(path: Location, step: int | None = None) -> SavedState:
    """`path` may also be one step's own folder."""
    location = checkpoint_folder(path)
    if step is None and (named := re.fullmatch(r"(.*)/step-(\d{8,})", location)):
        location, step = named[1], int(named[2])
    store = CheckpointStore(location)
    if not (steps := store.steps() if store.identity() is not None else []):
        raise InputError(f"There is no checkpoint in {location}. Give a run folder, or a run's checkpoint folder.")
    if step is not None and step not in steps:
        raise InputError(f"{location} has no step {step!r}. It has: {', '.join(map(str, sorted(steps)))}.")
    *newer, last = steps if step is None else [step]
    for tried in (*newer, last):
        try:
            record = store.read(tried)
            break
        except DamagedCheckpoint as damage:
            if tried == last:
                raise InputError(f"The checkpoint of step {tried} is damaged: {damage}.") from None
            logging.getLogger("tpu_ray").warning("Step %d is damaged, so an earlier one is read: %s", tried, damage)
    state = Folder(store.state_location(tried))
    return SavedState(state.location, tried, "jax" if state.exists(JAX_MANIFEST) else "torch_xla", record["checksums"])


def open_weights(path: Location) -> StoredArrays:
    folder = Folder(location := locate(path, "The path of the weights"))
    with _as_input_error(location):
        if location.endswith(".safetensors"):
            return StoredArrays(location, safetensors_arrays([location]))
        names = sorted(name for name in folder.names() if not name.startswith("."))
        if _RUN in names or "commit.json" in names:
            return find_checkpoint(location).arrays()
        if indexes := [name for name in names if name.endswith(".safetensors.index.json")]:
            names = sorted(set(json.loads(folder.read(indexes[0]))["weight_map"].values()))
        if files := [folder.path(name) for name in names if name.endswith(".safetensors")]:
            return StoredArrays(location, safetensors_arrays(files))
        folder = _orbax_item(folder)
        return StoredArrays(folder.location, orbax_arrays(folder))


def _orbax_item(folder: Folder) -> Folder:
    """A manager's folder has steps, and a step has items."""
    steps = [name for name in folder.names() if name.isdecimal() and folder.exists(f"{name}/_CHECKPOINT_METADATA")]
    # In a bucket, a step has its final name from the start.
    steps = [name for name in steps if not is_remote(folder.location) or folder.exists(f"{name}/commit_success.txt")]
    if steps:
        folder = Folder(folder.path(max(steps, key=int)))
    if folder.exists(ORBAX_METADATA):
        return folder
    items = sorted(name for name in folder.names() if folder.exists(f"{name}/{ORBAX_METADATA}"))
    if len(items) > 1:
        raise InputError(f"{folder.location} has several checkpoints: {', '.join(items)}. Add one to the path.")
    if not items:
        problem = "has neither safetensors nor an Orbax checkpoint" if folder.exists("") else "does not exist"
        raise InputError(f"{folder.location} {problem}. Every host must see the weights: use gs:// or a shared folder.")
    return Folder(folder.path(items[0]))


def _jax_arrays(location: str) -> list[tuple[tuple[str, ...], StoredArray]]:
    """Each by its path in the state."""
    folder = Folder(location)
    kinds = manifest_arrays(location, folder.read(JAX_MANIFEST))
    stored = orbax_arrays(folder) if folder.exists(ORBAX_METADATA) else {}
    return [
        (tuple(map(unquote, name.split(".")[1:])), stored.get(name) or _empty(kind)) for name, kind in kinds.items()
    ]


def _empty(kind: str) -> StoredArray:
    """An array of size zero is only in the manifest."""
    dtype, _, lengths = kind.partition("[")
    shape = tuple(json.loads(f"[{lengths}"))
    return StoredArray(shape, lambda boxes: [np.empty([b - a for a, b in box], numpy_dtype(dtype)) for box in boxes])


def _torch_module(name: str) -> Any:
    try:
        return import_module(f"tpu_ray.frameworks.torch_xla.{name}")
    except ModuleNotFoundError as error:
        raise InputError(f'Reading PyTorch\'s weights needs {error.name}: pip install ".[torch]"') from None


@contextmanager
def _as_input_error(location: str) -> Iterator[None]:
    try:
        with as_os_error(location):
            yield
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise InputError(f"{error.filename or location} can't be read: {reason(error)}.") from None
    except json.JSONDecodeError as error:
        raise InputError(f"A JSON file in {location} is damaged: {error}.") from None
