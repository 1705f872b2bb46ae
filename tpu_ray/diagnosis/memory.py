"""What memory readings say."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import median

from tpu_ray.core.errors import Cause, Diagnosis, Severity
from tpu_ray.core.messages import DeviceMemory
from tpu_ray.core.settings import setting
from tpu_ray.core.text import size
from tpu_ray.diagnosis.known_errors.fixes import FIT_COMMAND

READINGS_FOR_GROWTH = 6
_IMBALANCE = 1.25
# Differences below this share of a device's memory endanger nothing.
_NOTICEABLE_SHARE = 0.01
_NOTICEABLE_GROWTH = 1.05
_NOTICEABLE_BYTES = 2**20


def diagnose_need(
    bytes_needed: int | None, readings: Sequence[DeviceMemory], has_mesh: bool = False
) -> Diagnosis | None:
    small = [r for r in readings if bytes_needed and r.bytes_limit is not None and bytes_needed > r.bytes_limit]
    if not small:
        return None
    emulated = " (emulated)" if small[0].emulated else ""
    shard = f"give more of {setting('mesh')} to fsdp" if has_mesh else f"set {setting('sharding=fsdp')}"
    return Diagnosis(
        Cause.HBM_EXHAUSTED,
        f"the compiled step needs {size(bytes_needed)} on a device that has {size(small[0].bytes_limit)}{emulated}",
        f"Lower {setting('batch_size')}, {shard}, or take a larger slice. {FIT_COMMAND} shows what fits.",
        sorted({reading.rank for reading in small}),
        check="memory",
    )


def _held(reading: DeviceMemory) -> int:
    """Without the programs' scratch, beside which a stray or growing array would go unnoticed."""
    return (reading.bytes_used or 0) - (reading.bytes_reserved or 0)


def diagnose_imbalance(readings: Sequence[DeviceMemory]) -> Diagnosis | None:
    known = [(_held(r), r) for r in readings if r.bytes_used is not None]
    if not known:
        return None
    usual = median(used for used, _ in known)
    full = [r for used, r in known if used > usual * _IMBALANCE + (r.bytes_limit or 0) * _NOTICEABLE_SHARE]
    if not full:
        return None
    return Diagnosis(
        Cause.HBM_EXHAUSTED,
        f"memory is out of balance: {full[0].device} holds {size(_held(full[0]))}, and most devices {size(usual)}",
        "Look for an array made outside the step without a sharding: it lands on the host's first device.",
        sorted({reading.rank for reading in full}),
        severity=Severity.WARNING,
    )


def diagnose_growth(history: Sequence[Sequence[DeviceMemory]]) -> Diagnosis | None:
    """`history` has every device's readings at each of the last few times."""
    if len(history) < READINGS_FOR_GROWTH:
        return None
    growing = []
    for series in zip(*history, strict=True):
        used = [_held(reading) for reading in series]
        steady = used[0] and all(later > earlier for earlier, later in pairwise(used))
        if steady and used[-1] > used[0] * _NOTICEABLE_GROWTH + _NOTICEABLE_BYTES:
            growing.append(series)
    if not growing:
        return None
    first, last = growing[0][0], growing[0][-1]
    return Diagnosis(
        Cause.HBM_EXHAUSTED,
        f"memory grows steadily: {first.device} went from {size(_held(first))} to {size(_held(last))} "
        f"in {len(history)} readings",
        "Look for device arrays that are kept from step to step, as in a list or a cache.",
        sorted({series[0].rank for series in growing}),
        severity=Severity.WARNING,
    )
