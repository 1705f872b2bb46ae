"""From a gang's events to its gauges."""

from types import SimpleNamespace

import pytest

from tpu_ray.gang import metrics
from tpu_ray.gang.metrics import MeteredObserver
from tpu_ray.gang.observer import Observer
from tpu_ray.runtime import context


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=100.0, monotonic=lambda: clock.now)
    for module in (metrics, context):
        monkeypatch.setattr(module, "time", clock)
    return clock


def test_a_host_that_lags_moves_neither_the_step_nor_its_time(clock):
    figures = metrics.GangMetrics()
    figures.reported(2, 1)
    figures.time_steps()
    assert (figures.step, figures.step_s) == (1, None)
    for step in range(2, 12):
        clock.now += 0.25
        figures.reported(2, step)
        clock.now += 0.25
        figures.reported(0, step - 1)
    figures.time_steps()
    assert (figures.step, figures.step_s) == (11, 0.475)


@pytest.mark.parametrize(("restart", "rank"), [(False, 0), (True, 3)])
def test_steps_may_begin_again_and_the_pause_is_not_a_step(clock, restart, rank):
    figures = metrics.GangMetrics()
    figures.reported(0, 50)
    clock.now += 1000
    if restart:
        figures.restarted()
    figures.reported(rank, 1)
    clock.now += 2
    figures.reported(rank, 2)
    figures.time_steps()
    assert (figures.step, figures.step_s, figures.restarts) == (2, 2, restart)


@pytest.mark.parametrize(("reading_s", "expected"), [(0, 30), (1, 3)])
def test_memory_is_read_at_intervals_and_more_rarely_if_that_is_slow(clock, reading_s, expected):
    def read():
        clock.now += reading_s
        return []

    meter, sent = context.MemoryMeter(), []
    framework = SimpleNamespace(has_started_devices=lambda: True, device_memory=read)
    while clock.now < 400:
        meter.read_if_due(framework, SimpleNamespace(send=sent.append))
        clock.now += 0.125
    assert len(sent) == expected


def test_memory_readings_are_passed_on():
    inner, seen = Observer(), []
    inner.memory = seen.append
    MeteredObserver(inner).memory([])
    assert seen == [[]]


def test_the_gauge_of_slices_follows_a_resize(monkeypatch):
    monkeypatch.setattr(MeteredObserver, "_run", lambda self: None)
    observer, shown = MeteredObserver(Observer()), []
    for names in ("ab", "b", "ba"):
        observer.placed([SimpleNamespace(name=name, emulated=True, members=[0, 1]) for name in names], "job")
        shown += [value for name, value, _ in observer._samples() if name == "tpu_ray_slices"]
    assert shown == [2, 1, 2]
