"""The weights that a run without a checkpoint starts from, if not from those of `init`."""

from tpu_ray.checkpoint.reading import Location, SavedState, checkpoint_folder, find_checkpoint
from tpu_ray.checkpoint.writer import in_store
from tpu_ray.core.errors import InputError
from tpu_ray.core.settings import setting
from tpu_ray.frameworks.protocol import TakenWeights
from tpu_ray.gang.controller import GangController
from tpu_ray.gang.worker_group import WorkerGroup
from tpu_ray.training.state_checks import StateChecker
from tpu_ray.training.worker import TrainWorker

_NAMES_SHOWN = 6


class ExistingWeights:
    """Those of `init_from`, or else those of the workload's `warm_start`."""

    def __init__(self, gang: GangController, init_from: Location | None, checker: StateChecker) -> None:
        self._gang, self._init_from, self._checker = gang, init_from, checker
        self._source: SavedState | None = None

    def find(self) -> SavedState | None:
        """Only once, so that a restart gets the same step although the other run has saved since."""
        if self._init_from is not None and self._source is None:
            # Only the driver need see a run folder, and only the hosts its checkpoints.
            found = self._gang.run(in_store, find_checkpoint, checkpoint_folder(self._init_from), name="init_from")[0]
            if isinstance(found, Exception):
                raise InputError(f"{setting('init_from')}: {found}")
            if found.framework != self._gang.spec.framework:
                raise InputError(
                    f"{setting('init_from')} is a run of {found.framework}. "
                    "To use its weights in another framework, call tpu_ray.load_weights in `warm_start`."
                )
            self._source = found
        return self._source

    def load(self, workers: WorkerGroup) -> bool:
        """Into the state that `init` has just made. False if there are none."""
        if (source := self.find()) is None:
            if is_warm := workers.run(TrainWorker.warm_start)[0]:
                self._checker.check(workers, 0)
            return bool(is_warm)
        taken: TakenWeights = workers.run(TrainWorker.take_weights, source)[0]
        if not taken.names:
            raise InputError(f"{setting('init_from')}: this workload's state has nothing that counts as a weight.")
        self._checker.check(workers, 0)
        checksums = self._checker.checksums
        if odd := [name for name in taken.unchanged if source.checksums.get(name, checksums[name]) != checksums[name]]:
            raise InputError(f"{source.location} is damaged: {odd[0]} does not match the checksum saved with it.")
        fresh = _branches(checksums.keys() - set(taken.names))
        self._gang.observer.event(
            "initialized_from", tags={"init_from": source.location, "init_from.step": source.step}
        )
        self._gang.observer.status(
            f"Starting from the weights of step {source.step} in {self._init_from}: {_branches(set(taken.names))}"
            + f". Made anew: {fresh}" * bool(fresh)
        )
        return True


def _branches(names: set[str]) -> str:
    tops = sorted({name.partition("/")[0] for name in names if not name.startswith("_")})
    return ", ".join(tops[:_NAMES_SHOWN]) + " and more" * (len(tops) > _NAMES_SHOWN)
