"""How long a reservation waits while an autoscaler is at work, on a clock that jumps."""

import math
from types import SimpleNamespace

import pytest

from tests.failures import failure_of
from tpu_ray.cluster import autoscaler, ray_internals, reservation
from tpu_ray.cluster.ray_internals import AutoscalerStatus
from tpu_ray.core.timeouts import Timeouts
from tpu_ray.slices.inventory import WORKER_LABEL, LiveSlice, TpuNode
from tpu_ray.slices.shape import resolve_slice

SHAPE = resolve_slice("v4-8")
BUSY = [LiveSlice("taken", SHAPE, [TpuNode("id", "127.0.0.1", 1, {WORKER_LABEL: "0"}, {"TPU": 4}, "another job")])]


@pytest.mark.parametrize(
    ("slices", "launching", "timeouts", "ends_at"),
    [
        ([], (0, 0), {}, 30),
        ([], (10, math.inf), {}, 10 + 1800),
        ([], (10, 200), {}, 200 + 60),
        (BUSY, (0, 0), {}, 300),
        (BUSY, (10, 200), {"slice_busy_s": 5000}, 5000),
        (BUSY, (4000, math.inf), {"slice_busy_s": 5000}, 4000 + 1800),
        (BUSY, (0, math.inf), {"slice_busy_s": 0}, 1),
    ],
)
def test_a_launch_lengthens_the_wait_and_never_shortens_it(monkeypatch, slices, launching, timeouts, ends_at):
    clock = SimpleNamespace(now=0)
    clock.monotonic, clock.sleep = lambda: clock.now, lambda _: setattr(clock, "now", clock.now + 1)
    for module in (autoscaler, reservation):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(reservation, "survey", lambda *_: slices)
    monkeypatch.setattr(reservation, "silent_nodes", lambda _: set())
    monkeypatch.setattr(autoscaler, "placement_group", lambda *args, **kwargs: None)
    began, ended = launching
    monkeypatch.setattr(
        ray_internals, "autoscaler_status", lambda _: AutoscalerStatus(False, began <= clock.now < ended)
    )
    failure_of(reservation.reserve_slices, SHAPE, [1], Timeouts.of(timeouts), lambda _: None, tuple)
    assert clock.now == pytest.approx(ends_at, abs=2)
