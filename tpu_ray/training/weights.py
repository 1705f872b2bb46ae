"""Brings the final weights to the driver, for runs whose hosts share no folder."""

import zipfile
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from tpu_ray.frameworks.protocol import Pieces
from tpu_ray.training.remote import Trainers
from tpu_ray.training.trainer import Trainer

_OPTIMIZER = ("opt_state", "optimizer", "optimizer_state", "opt")


def fetch_weights(trainers: Trainers, names: Iterable[str], path: Path) -> None:
    """Writes an .npz, one array at a time. It takes all of the state but the optimizer's."""
    partial = path.with_suffix(".partial")
    with zipfile.ZipFile(partial, "w") as archive:
        for name in (name for name in names if name.partition("/")[0] not in _OPTIMIZER):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, _assemble(trainers.run(Trainer.pieces, name)), allow_pickle=False)
    partial.replace(path)


def _assemble(by_host: list[Pieces]) -> np.ndarray:
    parts = [part for host in by_host for part in host.parts]
    dtype = parts[0][1].dtype
    # The format has no bfloat16 or float8, and float32 holds them exactly.
    whole = np.empty(by_host[0].shape, dtype if dtype.isbuiltin == 1 else np.float32)
    for index, part in parts:
        whole[index] = part
    return whole
