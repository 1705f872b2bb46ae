"""Brings the final weights to the driver, a block at a time: one array may be larger than the driver's memory."""

import zipfile
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import IO

import numpy as np

from tpu_ray.training.blocks import Block, join_block
from tpu_ray.training.remote import Trainers
from tpu_ray.training.trainer import Trainer

MAX_BLOCK_BYTES = 32 * 2**20

_OPTIMIZER = ("opt_state", "optimizer", "optimizer_state", "opt")


def fetch_weights(trainers: Trainers, names: Iterable[str], path: Path) -> None:
    """Writes an .npz, whole or not at all. It takes all of the state but the optimizer's."""
    partial = path.with_suffix(".partial")
    try:
        with zipfile.ZipFile(partial, "w") as archive:
            for name in (name for name in names if name.partition("/")[0] not in _OPTIMIZER):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    _fetch_array(trainers, name, file)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _fetch_array(trainers: Trainers, name: str, file: IO[bytes]) -> None:
    for index in count():
        by_host: list[Block] = trainers.run(Trainer.read_block, name, index, MAX_BLOCK_BYTES)
        block = join_block(by_host)
        if index == 0:
            header = np.lib.format.header_data_from_array_1_0(block) | {"shape": tuple(by_host[0].array_shape)}
            np.lib.format.write_array_header_1_0(file, header)
        file.write(block.tobytes())
        if by_host[0].is_last:
            return
