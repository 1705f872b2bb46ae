"""How to train, whatever the workload."""

from dataclasses import dataclass, field

from tpu_ray.training.faults import Fault
from tpu_ray.training.retry import RetryPolicy


@dataclass(frozen=True)
class TrainingPlan:
    steps: int
    seed: int
    batch_size: int
    sharded: bool
    eval_batches: int
    check_every: int
    memory_every_s: float
    compile_cache: str | None = None
    """A folder on the driver."""
    retry: RetryPolicy = field(default_factory=RetryPolicy)
    max_bad_steps: int = 0
    """How many steps in a row may have a loss that is not finite."""
    faults: tuple[Fault, ...] = ()
