"""What a stage is given."""

import os
from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import cached_property, partial
from pathlib import Path

import ray

from pipelines.config import Config
from pipelines.preparation import Prepared
from tpu_ray.cluster.local.registry import pods, token_file
from tpu_ray.cluster.ray_internals import HAS_TOKEN_AUTHENTICATION, dashboard_url
from tpu_ray.core.errors import Diagnosis
from tpu_ray.core.signals import Interrupts
from tpu_ray.deploy.connect import cluster_for
from tpu_ray.emulator.pod import Pod, lose_and_replace
from tpu_ray.gang.controller import GangController
from tpu_ray.gang.gang import Gang
from tpu_ray.tracking.mlflow.tracker import Tracker
from tpu_ray.tracking.observer import TerminalObserver
from tpu_ray.tracking.record import RunRecord
from tpu_ray.training.controller import TrainController
from tpu_ray.training.goodput import Goodput


class Job:
    """Users' stages may rely on `config`, `gang`, `folder`, `say` and `log_metrics`."""

    def __init__(
        self, prepared: Prepared, record: RunRecord, observer: TerminalObserver, interrupts: Interrupts
    ) -> None:
        self.prepared, self.record, self.observer, self.interrupts = prepared, record, observer, interrupts
        self.goodput = Goodput()
        self.training: TrainController | None = None
        self.dashboard: str | None = None
        self.pod: Pod | None = None
        self.started_ray = False
        self.on_head_lost: Callable[[GangController, Diagnosis], None] = lambda controller, lost: None
        self._resources = ExitStack()

    @property
    def config(self) -> Config:
        return self.prepared.config

    @property
    def folder(self) -> Path:
        return self.record.folder.path

    @property
    def gang(self) -> Gang:
        return Gang(self.started_controller)

    def say(self, text: str) -> None:
        """To the terminal and the log."""
        self.observer.status(text)

    def log_metrics(self, metrics: dict[str, float], step: int = 0) -> None:
        self.observer.event("metrics", step=step, metrics=metrics)

    @cached_property
    def controller(self) -> GangController:
        """The cluster is reached, and the slice taken, when a stage first needs them."""
        spec = self.prepared.spec
        cluster = cluster_for(self.config.cluster, spec.shape, self.say, num_slices=spec.num_slices, dashboard=True)
        earlier = pods()
        self.pod = self._resources.enter_context(cluster)
        self.started_ray = os.environ.get("RAY_ADDRESS") in pods().keys() - earlier.keys()
        self.dashboard = dashboard_url()
        controller = self._resources.enter_context(closing(GangController(spec, self.observer)))
        controller.on_head_lost = partial(self.on_head_lost, controller)
        controller.reserve()
        live = controller.slices[0]
        self.record.placed(live.shape, live.emulated)
        self.say(f"Reserved {', '.join(live.name for live in controller.slices)}")
        if self.dashboard:
            token = f" (token: cat {token_file(self.pod.address)})" if self.pod and HAS_TOKEN_AUTHENTICATION else ""
            self.say(f"Dashboard: {self.dashboard}{token}")
        return controller

    @property
    def started_controller(self) -> GangController:
        if self.controller.dispatcher is None:
            self.controller.start()
        return self.controller

    def track(self) -> None:
        """Starts the MLflow run, once it is known which run this is."""
        if self.record.tracker is None:
            mlflow, lineage = self.config.mlflow, self.prepared.lineage
            name = (
                mlflow.run_name
                or f"{self.prepared.recipe.target.rpartition('.')[2]} on {self.prepared.spec.shape.name}"
            )
            tracker = Tracker(
                self.record.folder,
                tracking_uri=mlflow.tracking_uri,
                experiment=mlflow.experiment,
                run_name=name,
                run_key=lineage.run_key,
                earlier=lineage.earlier,
            )
            self.record.track(tracker)

    def lose_host(self, rank: int) -> None:
        """For rehearsal. A node of a cluster that is not ours is not ours to end, so there only its actor dies."""
        if self.pod:
            lose_and_replace(self.pod, self.controller.hosts.nodes[rank].node_id)
        else:
            self.say("This cluster is not the pipeline's own, so the rehearsal ends the host's actor, not its node.")
            ray.kill(self.controller.hosts.actors[rank])

    def close(self) -> None:
        self._resources.close()
