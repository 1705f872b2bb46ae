"""Every key of the pipeline, with its type and default."""

from dataclasses import dataclass, field
from typing import Any

from omegaconf import MISSING


@dataclass
class PipelineSection:
    """The `pipeline` keys: which stages run."""

    stages: list[str] = MISSING


@dataclass
class DataSection:
    """The `data` keys: what to train on."""

    path: str | None = None
    """A file, a folder or a glob; local or gs://. Null is Python's own standard library."""
    eval_path: str | None = None
    """The same, for the held-out data. Null is the folder's validation or test split, or else a part of `path`."""
    text_field: str = "text"
    format: str | None = None
    """text, json, csv, tsv or legacy. Null goes by each file's name and content."""
    encoding: str | None = None
    """Of text that is not Unicode, as in windows-1252."""
    token_dtype: str | None = None
    """uint16, int32, uint32 or int64, for raw token files."""
    pack: bool = True
    """Lets examples share a row."""
    cache_dir: str | None = None
    """Where token files go. Null is ~/.cache/tpu-ray, or beside a gs:// source."""


@dataclass
class TrainSection:
    """The `train` keys. Each but `epochs` sets the field of that name in `tpu_ray.TrainConfig`."""

    steps: int = 40
    epochs: float | None = None
    """Passes over data.path, in place of `steps`."""
    seed: int = 0
    batch_size: int = MISSING
    """Rows in the global batch. It must divide by the devices that split the rows."""
    sharding: str = MISSING
    """replicated: every device has all of the state. fsdp: each has a share."""
    mesh: Any = None
    """The axes' sizes within a slice, as in {fsdp: -1, tensor: 2}. If it is set, `sharding` is not used."""
    init_from: str | None = None
    """Another run's folder or checkpoint.dir, to start from its weights."""
    prefetch: int = 32
    """How many batches each host loads ahead."""
    compile_cache: bool = True
    """Keeps compiled JAX programs in ~/.cache/tpu-ray on the driver, for later runs."""
    eval_batches: int = 4
    eval_every: int | None = None
    """Steps between evaluations during training."""
    check_every: int = 100
    """Steps between comparisons of the hosts' replicated state. Each checkpoint compares it too."""
    max_bad_steps: int = 0
    """How many steps in a row may have a loss that is not finite, for a workload that skips such steps."""


@dataclass
class CheckpointSection:
    """The `checkpoint` keys: where to save, and how often."""

    dir: str | None = None
    """A folder that all hosts share, or a gs:// URL. Null is the run folder, if the hosts can see it."""
    every: Any = 20
    """Steps between checkpoints, or a time such as 15m. There is always one after the last step."""
    keep: int = 3
    snapshot_every: Any = "auto"
    """Steps between copies of the state in the hosts' memory, or off. auto spends at most 1% of the time on them."""


@dataclass
class ProfileSection:
    """The `profile` keys: which steps to trace."""

    start: int | None = None
    """The first step. Null is no trace."""
    steps: int = 3


@dataclass
class RecoverySection:
    """The `recovery` keys. Each sets the field of that name in `tpu_ray.TrainConfig`."""

    max_failures: int = 10
    max_preemptions: int = 100
    max_without_progress: int = 3
    max_per_slice: int = 3
    backoff_s: float = 5
    """The first wait before a restart. It grows fourfold with each failure that gets no further."""


@dataclass
class RuntimeSection:
    """The `runtime` keys: the surroundings of the processes that own the chips."""

    env: dict[str, str] = field(default_factory=dict)
    """Variables for the runtimes, set before any import."""
    python: str | None = None
    """The runtimes' Python, on the hosts. Null is Ray's."""


@dataclass
class MlflowSection:
    """The `mlflow` keys: where the run is logged."""

    tracking_uri: str | None = None
    """Null is MLFLOW_TRACKING_URI, or else mlflow.db in the current folder."""
    experiment: str = "tpu_ray"
    run_name: str | None = None


@dataclass
class RegisterSection:
    """The `register` keys: how the model enters MLflow's registry."""

    name: str | None = None
    """Of the registered model. Null is the workload's class, as in jax_lm for JaxLm."""
    max_gib: float = 8
    """A larger model is not uploaded to MLflow. It is written to shared storage, and registered by its location."""


@dataclass
class MemorySection:
    """The `memory` keys: when device memory is read and probed."""

    probe: str = "1MiB"
    """What the memory stage allocates on every device. 0 is no probe."""
    every_s: float = 30
    """Seconds between readings during training."""


@dataclass
class FitSection:
    """The `fit` keys: what to ask the TPU compiler."""

    search: str | None = None
    """batch: the largest batch that fits. slice: the smallest slice of each generation."""


@dataclass
class Config:
    """The schema that Hydra's config is held against."""

    slice: str | None = None
    num_slices: int = 1
    min_slices: int | None = None
    """The fewest slices to train on while the others are away. Null is num_slices."""
    cluster: str = "auto"
    """auto, emulate, or a Ray cluster's address."""
    pipeline: PipelineSection = field(default_factory=PipelineSection)
    workload: dict[str, Any] = field(default_factory=dict)
    """`_target_` and its arguments."""
    model: dict[str, Any] = field(default_factory=dict)
    data: DataSection = field(default_factory=DataSection)
    train: TrainSection = field(default_factory=TrainSection)
    checkpoint: CheckpointSection = field(default_factory=CheckpointSection)
    resume: str | None = None
    """A run folder, or auto: continue from checkpoint.dir, and start afresh if it is empty."""
    resume_allow: Any = field(default_factory=list)
    """Keys whose values a resume may change. One name, or a list."""
    profile: ProfileSection = field(default_factory=ProfileSection)
    recovery: RecoverySection = field(default_factory=RecoverySection)
    stall_timeout_s: float = 120
    timeouts: dict[str, float] = field(default_factory=dict)
    skip_checks: Any = field(default_factory=list)
    """One name, or a list."""
    fault: Any = None
    """A failure to rehearse, as in kill:host2:step10, or a list of them."""
    runtime: RuntimeSection = field(default_factory=RuntimeSection)
    mlflow: MlflowSection = field(default_factory=MlflowSection)
    register: RegisterSection = field(default_factory=RegisterSection)
    memory: MemorySection = field(default_factory=MemorySection)
    fit: FitSection = field(default_factory=FitSection)
    verbose: bool = False
    """Shows the hosts' output on the terminal. It always goes to run.log."""
    extra: dict[str, Any] = field(default_factory=dict)
    """For your own stages."""
