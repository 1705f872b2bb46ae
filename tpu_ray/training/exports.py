"""Brings the files that a workload's `export` writes on host 0 to the driver, which may share no disk with it."""

import shutil
from pathlib import Path

from tpu_ray.training.remote import Trainers
from tpu_ray.training.trainer import Trainer


def fetch_export(trainers: Trainers, folder: Path) -> bool:
    """The folder appears whole or not at all. False if the workload exports nothing."""
    sizes: dict[str, int] = trainers.run(Trainer.export)[0]
    if not sizes:
        return False
    partial = folder.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    try:
        for name, num_bytes in sizes.items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            with (partial / name).open("wb") as file:
                while file.tell() < num_bytes:
                    if not file.write(trainers.run(Trainer.read_export, name, file.tell())[0]):
                        raise OSError(f"{name} shrank after the workload's export had returned.")
        trainers.run(Trainer.discard_export)
        shutil.rmtree(folder, ignore_errors=True)
        partial.replace(folder)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    return True
