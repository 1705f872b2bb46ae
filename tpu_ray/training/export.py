"""Brings the trained model to the driver, which may share no disk with the hosts, and has little memory."""

import zipfile
from collections.abc import Iterable
from functools import partial
from itertools import count
from pathlib import Path
from typing import IO

import numpy as np

from tpu_ray.core.files import replacing, writing
from tpu_ray.core.transfer import File, download
from tpu_ray.gang.worker_group import WorkerGroup
from tpu_ray.training.blocks import Block, join_block
from tpu_ray.training.exporter import Exporter
from tpu_ray.training.worker import TrainWorker

MAX_BLOCK_BYTES = 32 * 2**20

_OPTIMIZER = ("opt_state", "optimizer", "optimizer_state", "opt")


def fetch_export(
    workers: WorkerGroup, folder: Path, shared: str | None, max_bytes: float, *, hosts_see_folder: bool
) -> str | None:
    """Where the model now is, or None if the workload exports nothing. The driver's folder appears whole or not at all.

    A model of over `max_bytes` goes from the hosts to the `shared` location instead, if there is one.
    """
    exporters = WorkerGroup(workers.gang, TrainWorker.exporter, workers, name="export")

    def write_sharded(location: str) -> str:
        exporters.run(Exporter.write_weights, location)
        exporters.run(Exporter.write_rest, location)
        return location

    sharded_bytes = exporters.run(Exporter.sharded_bytes)[0]
    if shared and sharded_bytes > max_bytes:
        return write_sharded(shared)
    if sharded_bytes and hosts_see_folder:
        with replacing(folder) as draft:
            write_sharded(str(draft.absolute()))
        return str(folder)
    files: list[File] = exporters.run(Exporter.export)[0]
    if not files:
        return None
    if not shared or sum(file.num_bytes for file in files) <= max_bytes:
        with replacing(folder) as draft:
            download(files, draft, partial(workers.gang.run_on_host, 0))
        shared = None
    else:
        exporters.run(Exporter.copy_to, shared)
    exporters.run(Exporter.discard)
    return shared or str(folder)


def fetch_weights(workers: WorkerGroup, names: Iterable[str], path: Path | str) -> None:
    """Writes an .npz, whole or not at all, a block at a time. It takes all of the state but the optimizer's."""
    with writing(str(path)) as stream, zipfile.ZipFile(stream, "w") as archive:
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
