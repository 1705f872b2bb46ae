"""From Hydra's config to what the library takes. Whatever is wrong is found here, before any cluster starts."""

import difflib
import os
import re
from dataclasses import asdict, fields, is_dataclass
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from pipelines.config import Config
from pipelines.saved_config import secrets_in_config
from tpu_ray.core.errors import InputError
from tpu_ray.core.files import default_cache_dir
from tpu_ray.core.timeouts import Timeouts
from tpu_ray.gang.policies import RetryPolicy
from tpu_ray.gang.spec import GangSpec
from tpu_ray.slices.shape import resolve_slice
from tpu_ray.training.config import Fault, TrainConfig

_SHARDED = {"replicated": False, "fsdp": True}
_MINIMUMS = {
    "train.steps": 1,
    "train.seed": 0,
    "train.batch_size": 1,
    "train.eval_batches": 0,
    "train.check_every": 1,
    "train.max_bad_steps": 0,
    "checkpoint.every": 1,
    "checkpoint.keep": 1,
    "recovery.max_failures": 0,
    "recovery.max_preemptions": 0,
    "recovery.max_without_progress": 1,
    "recovery.max_per_slice": 1,
    "recovery.backoff_s": 0,
    "stall_timeout_s": 1,
    "memory.every_s": 0,
    "register.max_gib": 0,
}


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
        merged = OmegaConf.merge(OmegaConf.structured(Config), OmegaConf.to_container(raw, resolve=True) or {})
        config = OmegaConf.to_object(merged)
    except OmegaConfBaseException as error:
        if isinstance(error, KeyError | AttributeError) and "Interpolation" not in type(error).__name__:
            raise no_such_key(str(error.full_key)) from None
        raise InputError(f"{error.full_key}: {str(error).splitlines()[0]}") from None
    assert isinstance(config, Config)
    for key, least in _MINIMUMS.items():
        if not (value := OmegaConf.select(merged, key)) >= least:
            raise InputError(f"{key} must be at least {least}, but is {value}.")
    if config.train.seed >= 2**32:
        raise InputError("train.seed must be below 2**32.")
    if config.train.sharding not in _SHARDED:
        raise InputError(f"train.sharding must be one of {', '.join(_SHARDED)}, not {config.train.sharding!r}.")
    if config.fit.search not in (None, "batch", "slice"):
        raise InputError(f"fit.search must be batch or slice, not {config.fit.search!r}.")
    _check_registration(config)
    config.resume_allow = _listed(config.resume_allow)
    for key in config.resume_allow:
        if not key.startswith(("workload.", "model.")) and key not in _keys(Config):
            raise InputError(f"resume_allow: {no_such_key(key)}")
    if config.resume_allow and not config.resume:
        raise InputError("resume_allow says what a resume may change, so set resume too.")
    return config


def _check_registration(config: Config) -> None:
    name, stages = config.register.name, config.pipeline.stages
    if name is not None and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,127}", name):
        raise InputError(f"register.name takes up to 128 letters, digits, '_', '.' and '-', but is {name!r}.")
    if "register" in stages and "train" not in stages[: stages.index("register")]:
        raise InputError("The stage register needs train before it. In a resumed run that is done, train only loads.")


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
        for_training="train" in config.pipeline.stages,
        bring=("pipelines",),
        secrets=tuple(secrets_in_config(config.workload)),
    )


def training_plan(config: Config, spec: GangSpec) -> TrainConfig:
    train = config.train
    return TrainConfig(
        train.steps,
        train.seed,
        train.batch_size,
        _SHARDED[train.sharding],
        train.eval_batches,
        train.check_every,
        config.memory.every_s,
        os.path.join(default_cache_dir(), "programs") if train.compile_cache else None,
        RetryPolicy(**asdict(config.recovery)),
        train.max_bad_steps,
        tuple(Fault.parse(text, spec.num_hosts, train.steps) for text in _listed(config.fault)),
    )


def require_even_batch(batch_size: int, spec: GangSpec) -> None:
    devices = spec.num_devices
    if batch_size % devices:
        below = batch_size // devices * devices
        raise InputError(
            f"train.batch_size is {batch_size}, which does not divide among the {devices} devices of "
            f"{spec.shape.name}. Use {f'{below} or ' if below else ''}{below + devices}."
        )
