"""Writes the config down without its secrets."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from tpu_ray import redaction
from tpu_ray.tracking.run_folder import RunFolder


def remember_secrets(tree: Any, name: str = "") -> None:
    """Passwords in URIs, and the values of keys that are named like secrets, wherever they are."""
    if isinstance(tree, Mapping):
        for key, value in tree.items():
            remember_secrets(value, str(key))
    elif isinstance(tree, list):
        for item in tree:
            remember_secrets(item, name)
    elif isinstance(tree, str):
        redaction.remember_uri(tree)
        if redaction.is_credential_name(name):
            redaction.remember(tree)


def save_config(folder: RunFolder, config: Mapping[str, Any], overrides: list[str]) -> None:
    # An override may spell a secret with escapes that no search for it would find.
    shown = [f"{text.partition('=')[0]}={redaction.MASK}" if _may_hide_secret(text) else text for text in overrides]
    folder.write_text(".hydra/config.yaml", OmegaConf.to_yaml(redaction.redact_tree(config)))
    folder.write_text(".hydra/overrides.yaml", OmegaConf.to_yaml(redaction.redact_tree(shown)))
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
