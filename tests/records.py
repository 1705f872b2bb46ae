"""Reading back what a run has recorded in its folder."""

from tpu_ray.tracking.launch import EVENTS
from tpu_ray.tracking.mlflow.cursor import tracked_launches
from tpu_ray.tracking.run_folder import events_from


def read_events(path):
    """The events of every launch in a run folder, or in its events.jsonl."""
    return (event for event, _ in events_from(path / EVENTS if path.is_dir() else path, 0))


def recorded_run_id(folder):
    """The MLflow run of the folder's last launch, if it is known."""
    return next((cursor.run_id or cursor.continues for _, cursor in tracked_launches(folder)), None)
