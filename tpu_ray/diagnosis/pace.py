"""Warnings about a run that works, but more slowly than it should."""

from collections.abc import Sequence
from statistics import fmean, median

from tpu_ray.core.errors import Cause, Diagnosis, Severity
from tpu_ray.core.messages import Progress
from tpu_ray.core.settings import setting

STEPS_COMPARED = 20
_RECOMPILES_TOLERATED = 4
_NOTICEABLE_SHARE = 0.25
_NOTICEABLE_S = 0.01
_SAVING_SHARE = 0.05
# Saves of a shorter run cost too little to mention.
_SAVES_JUDGED_AFTER_S = 60


def diagnose_slow_host(own_work_s: Sequence[Sequence[float]], step_s: float) -> Diagnosis | None:
    """Steps end together everywhere, so this compares the time that each host spends before it joins a step."""
    usual_s = median(median(host) for host in own_work_s)
    margin_s = max(usual_s / 2, step_s * _NOTICEABLE_SHARE, _NOTICEABLE_S)
    # Steadily: in four steps out of five.
    slow = [rank for rank, host in enumerate(own_work_s) if sorted(host)[len(host) // 5] > usual_s + margin_s]
    if not slow:
        return None
    return Diagnosis(
        Cause.HOST_STALLED,
        f"steadily slower than others: {median(own_work_s[slow[0]]):.3f} s for its batch, against {usual_s:.3f} s",
        "Every step waits for it. Look at its data source, and at what else runs there (`top`).",
        slow,
        severity=Severity.WARNING,
    )


def diagnose_input_wait(waits_s: Sequence[Sequence[float]], step_s: float) -> Diagnosis | None:
    """For loaders that are too slow on average, on some hosts or on all. `step_s` is a mean too."""
    means_s = [fmean(host) for host in waits_s]
    if not (
        hosts := [rank for rank, own in enumerate(means_s) if own > max(step_s * _NOTICEABLE_SHARE, _NOTICEABLE_S)]
    ):
        return None
    return Diagnosis(
        Cause.HOST_STALLED,
        f"the input is too slow: a step of {step_s:.3f} s waits {max(means_s):.3f} s for its batch, on average",
        "Batches are loaded ahead, so the loader itself must get faster: prepare the data once, or load in parallel.",
        hosts,
        severity=Severity.WARNING,
    )


def diagnose_recompiling(progress: Sequence[Progress]) -> Diagnosis | None:
    hosts = [rank for rank, host in enumerate(progress) if host.recompiles > _RECOMPILES_TOLERATED]
    if not hosts:
        return None
    return Diagnosis(
        Cause.USER_ERROR,
        f"the step keeps recompiling: {progress[hosts[0]].recompiles} of the recent steps compiled something",
        "Pad batches to one shape, and jit once, outside the loop. JAX_LOG_COMPILES=1 shows what is compiled.",
        hosts,
        severity=Severity.WARNING,
    )


def diagnose_slow_saves(saving_s: float, training_s: float) -> Diagnosis | None:
    if training_s + saving_s < _SAVES_JUDGED_AFTER_S or saving_s <= _SAVING_SHARE * (training_s + saving_s):
        return None
    return Diagnosis(
        Cause.STORAGE_ERROR,
        f"saving takes {saving_s / (training_s + saving_s):.0%} of the time: {saving_s:.0f} s so far",
        f"Save less often, as with {setting('checkpoint_every')}=15m. Snapshots in memory cover most failures.",
        severity=Severity.WARNING,
    )
