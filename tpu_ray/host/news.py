"""What an actor has to tell the driver."""

from dataclasses import dataclass
from typing import Any

from tpu_ray.diagnosis.evidence import Progress


@dataclass(frozen=True)
class News:
    """Every answer to a call or a poll carries all that has happened since the last one."""

    number: int
    """Answers may overtake each other, and the driver puts them back in order."""
    messages: list[Any]
    output: str
    progress: Progress
    stopped: bool
