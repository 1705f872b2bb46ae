"""A loss or a state that is no longer finite."""

from collections.abc import Collection

from tpu_ray.core.errors import Cause, Diagnosis

_FIX = "Check the data, and continue from the last checkpoint with a lower learning rate."
_MAX_NAMES = 8


def diverged_loss(step: int, loss: float, bad_steps: int) -> Diagnosis:
    since = f", and has not been finite since step {step - bad_steps + 1}" if bad_steps > 1 else ""
    return Diagnosis(Cause.DIVERGED, f"the loss is {loss} at step {step}{since}", _FIX)


def diverged_state(step: int, arrays: Collection[str]) -> Diagnosis:
    summary = f"the state after step {step} has NaN or infinity in {len(arrays)} array(s)"
    return Diagnosis(Cause.DIVERGED, summary, _FIX, evidence="\n".join(sorted(arrays)[:_MAX_NAMES]), check="finite")
