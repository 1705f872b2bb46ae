"""Traces a few steps on every host, and brings the traces to the driver, in the layout that XProf reads."""

import shlex
from dataclasses import replace
from functools import partial
from pathlib import Path

from tpu_ray.core.errors import Cause, Diagnosis, Severity
from tpu_ray.core.files import reason, replacing
from tpu_ray.core.transfer import File, download
from tpu_ray.gang.worker_group import WorkerGroup
from tpu_ray.training.worker import TrainWorker

FOLDER = "profile"


class Profiler:
    """An entry of the schedule, which is due before the window's first step and after its last."""

    def __init__(self, window: range, output_dir: Path) -> None:
        self._window, self._output_dir = window, output_dir
        self._workers: WorkerGroup
        self._first: int | None = None
        """The step at which the running trace began."""
        self._is_over = False

    def attach(self, workers: WorkerGroup, step: int) -> None:
        """After a load. A trace is lost with its runtimes, so what is left of the window is traced again."""
        if self._first is not None and workers is self._workers:
            workers.run(TrainWorker.stop_trace)
        self._workers, self._first = workers, None
        if not self._is_over and step >= self._window[-1]:
            self._give_up(f"the run goes on from step {step}, after the steps that were to be traced", "")

    def next_pause(self, step: int) -> int | None:
        return None if self._is_over else self._window[0] - 1 if self._first is None else self._window[-1]

    def is_due(self, step: int) -> bool:
        pause = self.next_pause(step)
        return pause is not None and step >= pause

    def run(self, step: int) -> None:
        if self._first is not None:
            self.finish(step)
        elif problem := next(filter(None, self._workers.run(TrainWorker.start_trace)), None):
            self._workers.run(TrainWorker.stop_trace)
            self._give_up("the profiler did not start", problem)
        else:
            self._first = step + 1

    def finish(self, step: int) -> None:
        """Also for a run that stops within the window."""
        if self._first is None:
            return
        gang, folder, first = self._workers.gang, self._output_dir / FOLDER, self._first
        traces: list[File | str] = self._workers.run(TrainWorker.stop_trace)
        self._first = None
        if problem := next((trace for trace in traces if isinstance(trace, str)), None):
            self._give_up("the profiler failed", problem)
            return
        try:
            with replacing(folder / "plugins/profile" / f"steps_{first}-{step}") as draft:
                for rank, trace in enumerate(traces):
                    assert isinstance(trace, File)
                    download([replace(trace, name=f"host{rank}.xplane.pb")], draft, partial(gang.run_on_host, rank))
        except OSError as error:
            self._give_up(f"it could not be written to {folder}", reason(error))
            return
        self._workers.run(TrainWorker.discard_trace)
        self._is_over = True
        command = shlex.join(["xprof", "--logdir", str(folder.absolute())])
        gang.observer.event("profiled", first=first, step=step, command=command, artifacts=[FOLDER])
        gang.observer.status(f"Traced steps {first} to {step}. To open them, after `pip install xprof`: {command}")

    def _give_up(self, why: str, evidence: str) -> None:
        """A trace is not worth a run."""
        self._is_over = True
        summary, fix = f"there is no profile: {why}", "Training goes on. Ask for a later window when you resume."
        found = Diagnosis(Cause.UNKNOWN, summary, fix, evidence=evidence, severity=Severity.WARNING)
        self._workers.gang.observer.warning(found)
