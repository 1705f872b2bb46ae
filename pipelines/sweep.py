"""Gives each job of a sweep a checkpoint folder of its own."""

from typing import Any, ClassVar

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from tpu_ray.app import CheckpointStore


def _as_written(config: DictConfig) -> Any:
    section: Any = OmegaConf.to_container(config.checkpoint)
    return section["dir"]


class CheckpointFolders(Callback):
    """Hydra shows it the config that all jobs have in common, before the first of them."""

    _common: ClassVar[Any] = None
    _taken: ClassVar[set[str]] = set()

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        CheckpointFolders._common, CheckpointFolders._taken = _as_written(config), set()

    @classmethod
    def separate(cls, config: DictConfig, number: int) -> None:
        """A folder that the user has made differ from job to job stays as it is."""
        written, resume = _as_written(config), config.resume
        if written is None or resume not in (None, "auto"):
            return
        store = CheckpointStore(config.checkpoint.dir)
        is_shared = store.location in cls._taken or (written == cls._common and "${" not in written)
        cls._taken.add(store.location)
        # An earlier release left the first job's checkpoints in the folder itself.
        if is_shared and not (number == 0 and resume and store.identity()):
            config.checkpoint.dir = f"{store.location}/job-{number}"
