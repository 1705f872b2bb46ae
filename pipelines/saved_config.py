"""Writes the config down without its secrets."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from tpu_ray.app import RunFolder
from tpu_ray.core import MASK, redact_tree


def logged_params(config: Mapping[str, Any], raw: DictConfig) -> dict[str, Any]:
    """Every job has a `model` section, but only those keys count that the workload, or `extra`, refers to."""
    unresolved: Any = OmegaConf.to_container(raw)
    used = set(re.findall(r"[{:,]\s*model\b(?:[.\[](\w+))?", str([unresolved["workload"], unresolved["extra"]])))
    model = {key: value for key, value in config["model"].items() if key in used or "" in used}
    return {key: value for key, value in config.items() if key != "model"} | ({"model": model} if model else {})


def save_config(folder: RunFolder, config: Mapping[str, Any], overrides: list[str]) -> None:
    # An override may spell a secret with escapes that no search for it would find.
    shown = [f"{text.partition('=')[0]}={MASK}" if _may_hide_secret(text) else text for text in overrides]
    folder.write_text(".hydra/config.yaml", OmegaConf.to_yaml(redact_tree(config)))
    folder.write_text(".hydra/overrides.yaml", OmegaConf.to_yaml(redact_tree(shown)))
    folder.emit("config_saved", artifacts=[".hydra/config.yaml"])


def _may_hide_secret(override: str) -> bool:
    return override.lstrip("+").startswith("runtime") and "\\" in override


class SweepFileWithoutSecrets(Callback):
    """Hydra saves multirun.yaml, secrets and all, and has no setting against it. Each job saves its own config."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        file = Path(config.hydra.sweep.dir, "multirun.yaml")
        file.parent.mkdir(parents=True, exist_ok=True)
        if not os.path.lexists(file):
            file.symlink_to(os.devnull)

    def on_job_start(self, config: DictConfig, **kwargs: Any) -> None:
        if (file := Path(config.hydra.sweep.dir, "multirun.yaml")).is_symlink():
            file.unlink()
