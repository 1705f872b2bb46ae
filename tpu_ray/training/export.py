"""Brings the trained model to the driver, which may share no disk with the hosts, and has little memory."""

import zipfile
from collections.abc import Iterable
from functools import partial
from itertools import count
from pathlib import Path
from typing import IO

import numpy as np

from tpu_ray.core.files import replacing
from tpu_ray.core.transfer import File, download
from tpu_ray.gang.worker_group import WorkerGroup
from tpu_ray.training.blocks import Block, join_block
from tpu_ray.training.worker import TrainWorker

MAX_BLOCK_BYTES = 32 * 2**20

_OPTIMIZER = ("opt_state", "optimizer", "optimizer_state", "opt")


def fetch_export(workers: WorkerGroup, folder: Path) -> bool:
    """The folder appears whole or not at all. False if the workload exports nothing."""
    files: list[File] = workers.run(TrainWorker.export)[0]
    if not files:
        return False
    with replacing(folder) as draft:
        download(files, draft, partial(workers.gang.run_on_host, 0))
    workers.run(TrainWorker.discard_export)
    return True


def fetch_weights(workers: WorkerGroup, names: Iterable[str], path: Path) -> None:
    """Writes an .npz, whole or not at all, a block at a time. It takes all of the state but the optimizer's."""
    with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        for name in (name for name in names if name.partition("/")[0] not in _OPTIMIZER):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                _fetch_array(workers, name, file)


def _fetch_array(workers: WorkerGroup, name: str, file: IO[bytes]) -> None:
    for index in count():
        by_host: list[Block] = workers.run(TrainWorker.read_block, name, index, MAX_BLOCK_BYTES)
        block = join_block(by_host)
        if index == 0:
            header = np.lib.format.header_data_from_array_1_0(block) | {"shape": tuple(by_host[0].array_shape)}
            np.lib.format.write_array_header_1_0(file, header)
        file.write(block.tobytes())
        if by_host[0].is_last:
            return
