"""A deadline for each kind of wait."""

from collections.abc import Mapping
from dataclasses import dataclass, fields

from tpu_ray.core.errors import InputError


@dataclass(frozen=True)
class Timeouts:
    """Every deadline of a gang, in seconds. The names are public."""

    slice_busy_s: float = 300
    """For a slice that someone else holds. Raise it to queue behind long jobs."""
    slice_join_s: float = 10
    """For missing hosts to join, on a cluster that has no autoscaler."""
    autoscaler_s: float = 30
    """For an autoscaler to begin adding a slice. Raise it if the autoscaler looks less often than every 5 s."""
    new_slice_s: float = 1800
    """For an autoscaler to add a slice, or for a lost slice to be replaced."""
    actor_s: float = 120
    """For each host's actor to start or answer. Raise it when a runtime_env installs packages."""
    chips_free_s: float = 10
    """For the kernel to release the chips after their last owner has gone."""
    exit_s: float = 20
    """For idle runtimes to exit by themselves before they are killed. 0 kills them at once."""
    init_s: float = 180
    """For every runtime to import its framework and find its peers. Raise it for thousands of chips."""
    heartbeat_s: float = 15
    """For a sign of life from a host. Raise it on a network that drops out."""
    head_s: float = 10
    """For Ray's head to answer again; four times that if its port is open. Raise it if heads get restarted."""
    stall_s: float = 120
    """For a training step. Ten times the longest recent step is allowed if that is more."""
    collective_s: float = 40
    """For hosts that wait in a collective after others have finished. Raise it if one computation takes longer."""
    save_s: float = 30
    """For a script to save and exit after SIGTERM."""
    silence_s: float = 120
    """For any sign of progress from a call that has no deadline. It only brings a warning, and then doubles."""
    slow_phase_s: float = 1800
    """For compiling, saving, loading, or any other call that tpu_ray makes for itself."""

    @classmethod
    def of(cls, changes: Mapping[str, float] | None) -> "Timeouts":
        names = [field.name for field in fields(cls)]
        for name, seconds in (changes or {}).items():
            if name not in names:
                raise InputError(f"There is no timeout called {name!r}. They are: {', '.join(names)}.")
            if not isinstance(seconds, int | float) or not seconds >= 0:
                raise InputError(f"The timeout {name} must be a number of seconds, not {seconds!r}.")
        return cls(**(changes or {}))
