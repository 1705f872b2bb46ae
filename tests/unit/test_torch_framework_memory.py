"""HBM figures as libtpu serves them."""

import pytest
from tpu_info.device import TpuChip
from tpu_info.metrics import get_chip_usage

from tests.standins.libtpu_metrics import DUTY_CYCLE, HANGS, TOTAL, USED, metrics_service
from tpu_ray.frameworks.torch_xla.libtpu_metrics import read_hbm

TOTALS = {4: 100, 5: 200}


def test_readings_are_those_that_tpu_info_shows(monkeypatch):
    with metrics_service({USED: {5: 7, 4: 0}, TOTAL: TOTALS, DUTY_CYCLE: {4: 12.5, 5: 0.0}}) as port:
        usage = get_chip_usage(TpuChip.V4, f"127.0.0.1:{port}")
        assert [each.duty_cycle_pct for each in usage] == [12.5, 0]
        shown = [(each.memory_usage, each.total_memory) for each in usage]
        monkeypatch.setenv("TPU_RUNTIME_METRICS_PORTS", f"{port},{port}")
        assert read_hbm(2) == shown == [(0, 100), (7, 200)]


@pytest.mark.parametrize(
    "used", [None, HANGS, {}, {5: 7}, {4: None, 5: None}], ids=["refused", "hangs", "empty", "partial", "no values"]
)
def test_what_the_service_does_not_tell_is_unknown(monkeypatch, used):
    with metrics_service({USED: used, TOTAL: TOTALS}) as port:
        monkeypatch.setenv("TPU_RUNTIME_METRICS_PORTS", str(port))
        assert read_hbm(2, timeout_s=3) == [(None, 100), (None, 200)]


def test_all_is_unknown_once_the_service_has_gone(monkeypatch):
    with metrics_service({USED: TOTALS, TOTAL: TOTALS}) as port:
        monkeypatch.setenv("TPU_RUNTIME_METRICS_PORTS", str(port))
    assert read_hbm(2) == [(None, None)] * 2
