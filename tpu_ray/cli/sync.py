"""tpu-ray sync."""

from pathlib import Path

from tpu_ray.tracking.mlflow.sync import deliver, registered_models
from tpu_ray.tracking.outcome import DIAGNOSED, caught, warnings_shown
from tpu_ray.tracking.terminal import Terminal


def sync_run(folder: Path, tracking_uri: str | None) -> int:
    terminal = Terminal()
    with caught(terminal) as outcome, warnings_shown(terminal, "tpu_ray"):
        if not deliver(folder, tracking_uri):
            return DIAGNOSED
        terminal.say("MLflow has all of this run.")
        for uri in registered_models(folder):
            terminal.say(f"Registered: {uri}")
    return outcome.exit_code
