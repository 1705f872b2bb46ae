"""From Hydra's config to what the library takes. Whatever is wrong is found here, before any cluster starts."""

import copy
import difflib
import math
import re
from dataclasses import fields, is_dataclass
from operator import attrgetter
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from pipelines.config import Config, RecoverySection, TrainSection
from pipelines.recipe import BUILT_IN
from tpu_ray import TrainConfig
from tpu_ray.app import GangSpec, resolve_slice, resolve_tracking_uri, training_modules, uses_unity_catalog
from tpu_ray.core import InputError, Timeouts, secrets_in_config

_MINIMUMS = {"stall_timeout_s": 1, "register.max_gib": 0}
_TRAIN_KEYS = {
    **{field.name: f"train.{field.name}" for field in fields(TrainSection) if field.name != "epochs"},
    **{field.name: f"recovery.{field.name}" for field in fields(RecoverySection)},
    "checkpoint_every": "checkpoint.every",
    "checkpoint_keep": "checkpoint.keep",
    "snapshot_every": "checkpoint.snapshot_every",
    "profile_start": "profile.start",
    "profile_steps": "profile.steps",
    "memory_every_s": "memory.every_s",
}
"""By the field of `TrainConfig` that each sets."""

SPELLINGS = {
    **_TRAIN_KEYS,
    "checkpoint_dir": "checkpoint.dir",
    "sharding=fsdp": "train.sharding=fsdp",
    'mesh={"fsdp": -1}': "'train.mesh={fsdp:-1}'",
    '{"fsdp": -1, "tensor": 2}': "'train.mesh={fsdp:-1,tensor:2}'",
    "resume=True": "resume=auto",
    "resume_allow={keys}": "'resume_allow=[{bare_keys}]'",
    "train again with resume=True": "run the command with resume=RUN_FOLDER, or auto with checkpoint.dir",
    "Run the command again": "Run the command again, with resume=RUN_FOLDER",
    "the timeout stall_s": "stall_timeout_s",
    "stall_s": "stall_timeout_s",
    "the timeout slow_phase_s": "timeouts.slow_phase_s",
    "env=": "runtime.env",
    "python=": "runtime.python",
    "tpu_ray.emulate()": "cluster=emulate",
    "the run folder": "hydra.run.dir",
    "the tracking URI": "mlflow.tracking_uri",
    "largest_batch": "pipeline=fit fit.search=batch",
    "smallest_slices": "pipeline=fit fit.search=slice",
}
"""What the library's messages are to say, so that they name what a user of the pipeline types."""


def _keys(section: Any, prefix: str = "") -> list[str]:
    keys = []
    for field in fields(section):
        keys += [prefix + field.name, *(_keys(field.type, f"{field.name}.") if is_dataclass(field.type) else [])]
    return keys


def no_such_key(key: str, also_known: list[str] | None = None) -> InputError:
    alike = difflib.get_close_matches(key, _keys(Config) + (also_known or []), n=1)
    return InputError(f"There is no key {key}." + (f" Did you mean {alike[0]}?" if alike else " --help lists them."))


def typed(raw: DictConfig) -> Config:
    """Hydra lets `+key=value` add anything, so the result is held against the schema once more."""
    try:
        merged = OmegaConf.merge(OmegaConf.structured(Config), _resolved(raw))
        config = OmegaConf.to_object(merged)
    except OmegaConfBaseException as error:
        if isinstance(error, KeyError | AttributeError) and "Interpolation" not in type(error).__name__:
            raise no_such_key(str(error.full_key)) from None
        raise InputError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    assert isinstance(config, Config)
    for key, least in _MINIMUMS.items():
        if not (value := OmegaConf.select(merged, key)) >= least:
            raise InputError(f"{key} must be at least {least}, but is {value}.")
    if config.fit.search not in (None, "batch", "slice"):
        raise InputError(f"fit.search must be batch or slice, not {config.fit.search!r}.")
    if (epochs := config.train.epochs) is not None and not 0 < epochs < math.inf:
        raise InputError(f"train.epochs must be above 0, but is {epochs}.")
    _check_registration(config)
    config.resume_allow = _listed(config.resume_allow)
    for key in config.resume_allow:
        if not key.startswith(("workload.", "model.")) and key not in _keys(Config):
            raise InputError(f"resume_allow: {no_such_key(key)}")
    if config.resume_allow and not config.resume:
        raise InputError("resume_allow says what a resume may change, so set resume too.")
    return config


def _resolved(raw: DictConfig) -> Any:
    """A preset's defaults for other keys are no part of the model. Its mesh is for built-in workloads with fsdp."""
    config = copy.deepcopy(raw)
    for key, value in (OmegaConf.select(config, "workload._train_", default=None) or {}).items():
        if OmegaConf.is_interpolation(config.train, key):  # The user has not set it.
            config.train[key] = None if key == "mesh" and config.train.sharding != "fsdp" else value
    config.checkpoint.every = config.checkpoint.every  # Resolved, before the keys that it comes from are taken out.
    for section in (config.get("workload"), config.get("model")):
        if isinstance(section, DictConfig):
            with open_dict(section):
                section.pop("_checkpoint_every_", None)
    if isinstance(config.get("model"), DictConfig) and "_mesh_" in config.model:
        suits = config.train.sharding == "fsdp" and str(config.workload.get("_target_")).startswith(BUILT_IN)
        with open_dict(config):
            if suits and OmegaConf.is_interpolation(config.train, "mesh"):
                config.train.mesh = OmegaConf.to_container(config.train, resolve=True)["mesh"]  # type: ignore[call-overload,index]
            del config.model["_mesh_"]
    return OmegaConf.to_container(config, resolve=True)


def _check_registration(config: Config) -> None:
    name, stages = config.register.name, config.pipeline.stages
    if name is not None and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}", name):
        raise InputError(f"register.name takes up to 128 letters, digits, '_', '.' and '-', but is {name!r}.")
    if "register" in stages and "train" not in stages[: stages.index("register")]:
        raise InputError("The stage register needs train before it. In a resumed run that is done, train only loads.")
    if goes_to_unity_catalog(config) and not re.fullmatch(r"[^.]+\.[^.]+\.[^.]+", name or ""):
        raise InputError(
            "The registry is Unity Catalog, where a model's name has three parts. "
            "Set register.name=CATALOG.SCHEMA.NAME, or leave register out of pipeline.stages. "
            "MLFLOW_REGISTRY_URI names another registry."
        )


def goes_to_unity_catalog(config: Config) -> bool:
    return "register" in config.pipeline.stages and uses_unity_catalog(resolve_tracking_uri(config.mlflow.tracking_uri))


def _listed(value: Any) -> list[str]:
    return [] if value is None else [str(item) for item in (value if isinstance(value, list) else [value])]


def gang_spec(config: Config, framework: str) -> GangSpec:
    if config.slice is None:
        raise InputError("Name a slice, as in: python -m pipelines.run +slice=v4-32")
    return GangSpec(
        resolve_slice(config.slice),
        framework,
        config.runtime.env,
        config.runtime.python,
        config.num_slices,
        _listed(config.skip_checks),
        Timeouts.of({"stall_s": config.stall_timeout_s, **config.timeouts}),
        also_preload=training_modules(framework) if "train" in config.pipeline.stages else (),
        bring=("pipelines",),
        secrets=tuple(secrets_in_config(config.workload)),
        min_slices=config.min_slices,
    )


def train_config(config: Config, spec: GangSpec, steps: int) -> TrainConfig:
    """Without its folders: whether there can be checkpoints is known only once there are hosts."""
    given = {name: attrgetter(key)(config) for name, key in _TRAIN_KEYS.items() if name != "steps"}
    made = TrainConfig(**given, steps=steps, fault=_listed(config.fault))
    made.faults(spec.num_hosts)
    return made
