"""Takes whole slices with a placement group for each, so that one can go and the others stay."""

import math
import random
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from tpu_ray.cluster.autoscaler import Answer, SliceRequest
from tpu_ray.cluster.releases import require_supported_ray
from tpu_ray.cluster.survey import holder_name, silent_nodes, survey
from tpu_ray.core.errors import Cause, Diagnosis, GangError
from tpu_ray.core.timeouts import Timeouts
from tpu_ray.diagnosis.availability import why_unavailable
from tpu_ray.slices.inventory import SLICE_LABEL, LiveSlice, TpuNode, head_resource
from tpu_ray.slices.shape import SliceShape

_POLL_S = 0.2
# A group over idle nodes is placed at once. One that is still pending has lost a race.
_PLACEMENT_S = 3
# Ray's count of free resources trails a release, so even a wait of zero looks for this long.
_MIN_WAIT_S = 1
_REMINDER_S = 30
_REDIAL_S = 5


@dataclass(frozen=True)
class Reservation:
    """A placement group, and the slice that it holds. Its bundles are in the order of the slice's members."""

    group: PlacementGroup
    live: LiveSlice

    def release(self) -> None:
        remove_placement_group(self.group)


def reserve_slices(
    shape: SliceShape,
    counts: Sequence[int],
    timeouts: Timeouts,
    status: Callable[[str], None],
    avoid: Callable[[], Collection[str]],
    *,
    replacing: bool = False,
    like: SliceShape | None = None,
) -> list[Reservation]:
    """The largest of `counts` that is free, all or nothing. It waits for the smallest, unless that is 0.

    When `replacing` a lost slice, it waits as if there were an autoscaler. `like` is the form of those already held.
    """
    require_supported_ray(shape)
    started, count = time.monotonic(), min(counts)
    shown, shown_at = "", started
    silent: set[str] = set()
    request, dial_at = SliceRequest(shape), started
    try:
        while True:
            slices = survey({*avoid(), *silent}, request.group)
            free = [live for live in _free(slices, shape) if like in (None, live.shape)]
            if chosen := next(filter(None, (_choose(free, own) for own in sorted(counts, reverse=True) if own)), None):
                request.withdraw()
                if reservations := _try_to_place(chosen):
                    return reservations
            if not count:
                return []
            if time.monotonic() >= dial_at:
                silent = silent_nodes(live for live in slices if live.shape.name == shape.name)
                dial_at = time.monotonic() + _REDIAL_S
                if silent:
                    continue
            findings = why_unavailable(slices, shape, count) or [_unplaceable(shape)]
            waited_s = time.monotonic() - started
            if waited_s > _MIN_WAIT_S:
                is_busy = findings[0].cause is Cause.SLICE_BUSY
                # Who won't queue for a busy slice does not want to pay for a second one either.
                if not chosen and (replacing or timeouts.slice_busy_s or not is_busy):
                    request.update(count, slices, like)
                limit_s = timeouts.new_slice_s if replacing else _limit_s(timeouts, is_busy, request, started)
                if waited_s > limit_s:
                    findings[0] = _with_answer(findings[0], request.answer, shape)
                    raise GangError(findings[0], findings)
                reason = findings[0].summary + request.answer.value
                if reason != shown or time.monotonic() - shown_at > _REMINDER_S:
                    limit = f" of {limit_s:.0f}" * math.isfinite(limit_s)
                    status(f"Waiting for a {shape.name} ({waited_s:.0f}{limit} s): {reason}")
                    shown, shown_at = reason, time.monotonic()
            time.sleep(_POLL_S)
    finally:
        request.withdraw()


def _limit_s(timeouts: Timeouts, is_busy: bool, request: SliceRequest, started: float) -> float:
    """An autoscaler only ever lengthens the wait."""
    limit_s = timeouts.slice_busy_s if is_busy else timeouts.slice_join_s
    if request.answer is Answer.LAUNCHING:
        return max(limit_s, request.launch_began - started + timeouts.new_slice_s)
    return max(limit_s, timeouts.autoscaler_s) if request.answer is Answer.ASKED else limit_s


def _with_answer(finding: Diagnosis, answer: Answer, shape: SliceShape) -> Diagnosis:
    if answer is Answer.NO_AUTOSCALER:
        return finding
    if answer is Answer.LAUNCHING:
        fix = (
            "`ray status` shows the pending nodes, and on GKE `kubectl describe pod` says why they are pending. "
            "If the cloud only needs longer, raise the timeout new_slice_s."
        )
    else:
        fix = (
            f"The autoscaler needs a group of {shape.name} slices that is below its maximum, "
            f"such as `tpu-ray manifest {shape.name} --worker-group` prints."
        )
    return replace(finding, summary=finding.summary + answer.value, fix=f"{fix} {finding.fix}")


@contextmanager
def looking_for(like: SliceShape, count: int) -> Iterator[Callable[[Collection[str]], list[LiveSlice]]]:
    """Gives what finds free slices of this form, apart from some nodes. Meanwhile an autoscaler is asked for them."""
    request, started = SliceRequest(like), time.monotonic()

    def look(avoid: Collection[str]) -> list[LiveSlice]:
        slices = survey(avoid, request.group)
        free = [live for live in _free(slices, like) if live.shape == like and not silent_nodes([live])]
        if time.monotonic() - started > _MIN_WAIT_S:
            # One more at a time, since an autoscaler that can't add all that it is asked for adds none.
            request.update(min(count, len(free) + 1), slices, like)
        return free

    try:
        yield look
    finally:
        request.withdraw()


def _free(slices: list[LiveSlice], shape: SliceShape) -> list[LiveSlice]:
    return [live for live in slices if live.shape.name == shape.name and live.state == "free"]


def _choose(free: list[LiveSlice], count: int) -> list[LiveSlice] | None:
    """Slices of one form. Shuffled, so that drivers that race rarely want the same one."""
    for first in random.SystemRandom().sample(free, len(free)):
        alike = [live for live in free if live is not first and live.shape == first.shape]
        if len(alike) >= count - 1:
            return sorted([first, *alike[: count - 1]], key=lambda live: live.name)
    return None


def _try_to_place(slices: list[LiveSlice]) -> list[Reservation] | None:
    with ExitStack() as undo:
        reservations = []
        # One after the other and by name, so that of two drivers that want the same slices, one gets them all.
        for live in slices:
            reservations.append(Reservation(_request(live), live))
            undo.callback(reservations[-1].release)
            if not reservations[-1].group.wait(_PLACEMENT_S):
                return None
        undo.pop_all()
    return reservations


def _request(live: LiveSlice) -> PlacementGroup:
    bundles, selectors = [], []
    for node in live.members:
        wanted = ("TPU", head_resource(live.shape))
        bundles.append({name: node.resources[name] for name in wanted if name in node.resources})
        selectors.append({SLICE_LABEL: live.name, "ray.io/node-id": node.node_id})
        if node.resources.get("TPU") not in (1, 2, 4, 8):
            raise GangError(_unusable_count(live, node))
    group: PlacementGroup = placement_group(bundles, "STRICT_SPREAD", holder_name(), bundle_label_selector=selectors)
    return group


def _unplaceable(shape: SliceShape) -> Diagnosis:
    return Diagnosis(
        Cause.SLICE_BUSY,
        f"a {shape.name} looks free, but Ray did not place a group on it",
        "Look for other jobs with `ray list placement-groups`, and for a failing node with `ray status`.",
        alternatives=[Cause.HOST_LOST],
    )


def _unusable_count(live: LiveSlice, node: TpuNode) -> Diagnosis:
    count = node.resources.get("TPU", 0)
    return Diagnosis(
        Cause.BAD_ENVIRONMENT if count else Cause.NO_TPU_DRIVER,
        f"Ray counts {count:g} TPU on worker {node.worker_id} of {live.name}, "
        f"which has {live.shape.chips_per_host} chips",
        "Check `ls /dev/accel* /dev/vfio` on that host, and restart Ray there without a TPU entry in --resources.",
        hosts=[node.worker_id or 0],
    )


def require_connection() -> None:
    """Without this, Ray would quietly start a cluster of its own, with no slice in it."""
    if not ray.is_initialized():
        raise RuntimeError("Ray is not connected. Call ray.init() first, or use `with tpu_ray.emulate(name):`.")
