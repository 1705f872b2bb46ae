"""What a stage is given."""

from pathlib import Path

from pipelines.config import Config
from pipelines.preparation import Prepared
from tpu_ray.app import Gang, GangController, Goodput, Session, TrainController


class Job:
    """One run of the pipeline. Users' stages may rely on `config`, `gang`, `folder`, `say` and `log_metrics`."""

    def __init__(self, prepared: Prepared, session: Session) -> None:
        self.prepared, self.session = prepared, session
        self.record, self.observer = session.record, session.observer
        self.goodput = Goodput()
        self.training: TrainController | None = None

    @property
    def config(self) -> Config:
        return self.prepared.config

    @property
    def folder(self) -> Path:
        return self.session.folder.path

    @property
    def gang(self) -> Gang:
        return Gang(self.started_controller)

    def say(self, text: str) -> None:
        """To the terminal and the log."""
        self.observer.status(text)

    def log_metrics(self, metrics: dict[str, float], step: int = 0) -> None:
        self.observer.event("metrics", step=step, metrics=metrics)

    @property
    def controller(self) -> GangController:
        """The slice is taken when a stage first needs it."""
        return self.session.gang

    @property
    def started_controller(self) -> GangController:
        if self.controller.dispatcher is None:
            self.controller.start()
        return self.controller

    def track(self) -> None:
        """Starts the MLflow run, once it is known which run this is."""
        mlflow, lineage, workload = self.config.mlflow, self.prepared.lineage, self.prepared.recipe.target
        self.session.track(
            tracking_uri=mlflow.tracking_uri,
            experiment=mlflow.experiment,
            run_name=mlflow.run_name or f"{workload.rpartition('.')[2]} on {self.prepared.spec.shape.name}",
            run_key=lineage.run_key,
            earlier=lineage.earlier,
        )
