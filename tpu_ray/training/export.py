"""Brings the trained model to the driver, which may share no disk with the hosts, and has little memory."""

import shutil
import zipfile
from collections.abc import Iterable
from itertools import count
from pathlib import Path
from typing import IO

import numpy as np

from tpu_ray.training.blocks import Block, join_block
from tpu_ray.training.worker import TrainWorker
from tpu_ray.training.worker_group import TrainWorkerGroup

MAX_BLOCK_BYTES = 32 * 2**20

_OPTIMIZER = ("opt_state", "optimizer", "optimizer_state", "opt")


def fetch_export(workers: TrainWorkerGroup, folder: Path) -> bool:
    """The folder appears whole or not at all. False if the workload exports nothing."""
    sizes: dict[str, int] = workers.run(TrainWorker.export)[0]
    if not sizes:
        return False
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        for name, num_bytes in sizes.items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            with (partial / name).open("wb") as file:
                while file.tell() < num_bytes:
                    if not file.write(workers.run(TrainWorker.read_export, name, file.tell())[0]):
                        raise OSError(f"{name} shrank after the workload's export had returned.")
        workers.run(TrainWorker.discard_export)
        shutil.rmtree(folder, ignore_errors=True)
        partial.replace(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return True


def fetch_weights(workers: TrainWorkerGroup, names: Iterable[str], path: Path) -> None:
    """Writes an .npz, whole or not at all. It takes all of the state but the optimizer's."""
    partial = path.with_suffix(".partial")
    try:
        with zipfile.ZipFile(partial, "w") as archive:
            for name in (name for name in names if name.partition("/")[0] not in _OPTIMIZER):
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    _fetch_array(workers, name, file)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _fetch_array(workers: TrainWorkerGroup, name: str, file: IO[bytes]) -> None:
    for index in count():
        by_host: list[Block] = workers.run(TrainWorker.read_block, name, index, MAX_BLOCK_BYTES)
        block = join_block(by_host)
        if index == 0:
            header = np.lib.format.header_data_from_array_1_0(block) | {"shape": tuple(by_host[0].array_shape)}
            np.lib.format.write_array_header_1_0(file, header)
        file.write(block.tobytes())
        if by_host[0].is_last:
            return
