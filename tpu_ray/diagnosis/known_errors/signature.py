"""What one kind of error looks like, and what it proves."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

from tpu_ray.core.errors import Cause


class Role(Enum):
    """What a matched error proves about the failure."""

    CAUSE = auto()
    """Says what is wrong."""
    SYMPTOM = auto()
    """A failure that some cause elsewhere in the log would explain better."""
    DEATH = auto()
    """A process ended. After a secondary error, that is only how a survivor goes down."""
    HINT = auto()
    """Vague, or a warning that a healthy job may print too."""
    SECONDARY = auto()
    """A healthy host's complaint about another."""
    AFTERMATH = auto()
    """Follows almost any failure."""
    HARMLESS = auto()
    """A warning that healthy jobs print. Nothing that it quotes counts."""


@dataclass(frozen=True, eq=False)
class Signature:
    """One known error: its phrases, and the diagnosis that they stand for."""

    cause: Cause
    role: Role
    summary: str
    phrases: list[str]
    """Any one is enough. `logs.phrases` has the notation."""
    fix: str | Callable[[str], str] | None = None
    """None for the cause's usual fix. A function makes it from the error's text."""
    alternatives: tuple[Cause, ...] = ()
    seen_by_peer: bool = False
    """The host that prints this is not the one at fault."""
    like_a_typo: bool = False
    """A slip in the user's code reads the same, and that is the likelier reading of a live failure."""
    only_if_fatal: bool = False
    """It does not count in an exception, where it only wraps the message."""
    quotes_nothing: bool = False
    """It is harmless, but an error beside it still counts."""
