"""What the pipeline and `tpu-ray exec` share: a cluster, a gang on it, and the record of the run."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from functools import cached_property
from typing import Any, NoReturn

from tpu_ray.cluster.local.registry import pods, token_file
from tpu_ray.cluster.ray_internals import HAS_TOKEN_AUTHENTICATION, dashboard_url
from tpu_ray.core.errors import Diagnosis
from tpu_ray.core.signals import Interrupts
from tpu_ray.deploy.connect import cluster_for
from tpu_ray.emulator.pod import Pod, lose_and_replace
from tpu_ray.gang.controller import GangController
from tpu_ray.gang.spec import GangSpec
from tpu_ray.tracking.mlflow.tracker import Tracker
from tpu_ray.tracking.observer import Shown, TerminalObserver
from tpu_ray.tracking.outcome import Outcome, caught, fail_and_exit
from tpu_ray.tracking.record import RunRecord
from tpu_ray.tracking.run_folder import RunFolder
from tpu_ray.tracking.terminal import Terminal


class Session:
    """One command's use of a slice. However that ends, the slice is released and the record is concluded."""

    def __init__(
        self,
        terminal: Terminal,
        folder: RunFolder,
        spec: GangSpec,
        cluster: str,
        *,
        source: str,
        params: dict[str, Any],
        shown: Shown,
        dashboard: bool = False,
    ) -> None:
        """`source` and `params` are for MLflow. With `dashboard`, a cluster of our own gets one, and it is shown."""
        self.terminal, self.folder = terminal, folder
        self.observer = TerminalObserver(terminal, folder, shown)
        self.record = RunRecord(folder, self.observer, spec, params, source)
        self.interrupts = Interrupts()
        self.save_without_head: Callable[[Diagnosis], None] = lambda lost: None
        """Called on another thread when Ray's head is lost. The hosts can still be reached for a while."""
        self._spec, self._cluster, self._wants_dashboard = spec, cluster, dashboard
        self._resources = ExitStack()
        self._pod: Pod | None = None
        self._dashboard_note: str | None = None
        self._conclude: Callable[[Outcome], None]

    @contextmanager
    def running(self, conclude: Callable[[Outcome], None]) -> Iterator[Outcome]:
        """Turns whatever ends the block into an outcome, and gives that to `conclude`, which has to call `end`."""
        self._conclude, folder = conclude, self.folder
        with folder.writes.in_background(), folder.capture_logs(), self.interrupts.installed(self.record.abandon):
            with caught(self.terminal) as outcome, self._resources:
                yield outcome
            # The run is over, and a signal now would only make its record untrue.
            with self.interrupts.deferred(self.terminal.say):
                conclude(outcome)

    @cached_property
    def gang(self) -> GangController:
        """The cluster is reached, and the slice taken, when this is first needed."""
        spec, say, earlier = self._spec, self.observer.status, pods()
        self._pod = self._resources.enter_context(
            cluster_for(self._cluster, spec.shape, say, num_slices=spec.num_slices, dashboard=self._wants_dashboard)
        )
        started_ray = os.environ.get("RAY_ADDRESS") in pods().keys() - earlier.keys()
        url = dashboard_url() if self._wants_dashboard else None
        if url and (self._pod or not started_ray):  # A single host's own Ray ends with the run.
            gone = " (gone with the emulated pod; `tpu-ray emulate` keeps one up)" if self._pod else ""
            self._dashboard_note = f"Dashboard: {url}{gone}"
        gang = self._resources.enter_context(closing(GangController(spec, self.observer)))
        gang.observer.run_name = str(self.folder.path)
        gang.on_head_lost = lambda lost: self._end_without_head(gang, lost)
        gang.reserve()
        self.record.placed(gang.slices[0].shape, gang.emulated)
        if self._wants_dashboard:
            say(f"Reserved {', '.join(live.name for live in gang.slices)}")
        if url:
            token = f" (token: cat {token_file(self._pod.address)})" if self._pod and HAS_TOKEN_AUTHENTICATION else ""
            say(f"Dashboard: {url}{token}")
        return gang

    def track(self, **options: Any) -> None:
        """Starts the MLflow run, unless it has been. The options are those of `Tracker`."""
        if self.record.tracker is None:
            self.record.track(Tracker(self.folder, **options))

    def lose_host(self, rank: int) -> None:
        """For rehearsal. A node of a cluster that is not ours is not ours to end, so there only its actor dies."""
        if self._pod:
            lose_and_replace(self._pod, self.gang.hosts.nodes[rank].node_id)
        else:
            self.observer.status(
                "This cluster is not the pipeline's own, so the rehearsal ends the host's actor, not its node."
            )
            self.gang.hosts.kill(rank)

    def release(self) -> None:
        """Gives the slice up ahead of the end."""
        self._resources.close()

    def end(self, outcome: Outcome) -> None:
        self.record.end(outcome, self.interrupts.received)

    def show_dashboard(self) -> None:
        if self._dashboard_note:
            self.terminal.say(self._dashboard_note)

    def _end_without_head(self, gang: GangController, lost: Diagnosis) -> NoReturn:
        self.save_without_head(lost)
        gang.abort(lost)
        self._dashboard_note = None
        fail_and_exit(self.terminal, lost, self._conclude)
