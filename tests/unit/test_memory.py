"""Memory reports and warnings."""

from types import SimpleNamespace

import pytest

from tpu_ray.core.errors import InputError
from tpu_ray.core.messages import DeviceMemory
from tpu_ray.diagnosis.memory import diagnose_growth, diagnose_imbalance, diagnose_need
from tpu_ray.diagnosis.memory_report import MemoryReport, Readings, memory_metrics
from tpu_ray.gang.device_checks import measure, parse_probe
from tpu_ray.gang.observer import Observer
from tpu_ray.host.probes import memory as ram
from tpu_ray.slices.shape import resolve_slice
from tpu_ray.training.memory_watch import MemoryWatch

GIB = 2**30


def readings(*used):
    return [DeviceMemory(n // 4, f"tpu:{n}", value, value and 32 * GIB, value, False) for n, value in enumerate(used)]


def test_a_reading_that_cannot_be_had_is_unknown_and_never_zero():
    report = MemoryReport(readings(GIB, None, GIB, GIB), [ram.HostMemory(GIB, 2 * GIB)])
    assert report.to_json()["total"] == {"bytes_used": None, "peak_bytes": None, "bytes_limit": None}
    assert report.table().count("unknown") == 9
    assert set(memory_metrics(report.devices)) == {f"memory/host0/device{n}_bytes" for n in (0, 2, 3)}
    assert diagnose_need(64 * GIB, readings(None)) is None


def test_imbalance():
    assert diagnose_imbalance(readings(*[8 * GIB] * 7, 9 * GIB)) is None
    assert diagnose_imbalance(readings(*[8 * GIB] * 7, 14 * GIB)).hosts == [1]


def test_only_steady_growth_is_warned_of():
    assert diagnose_growth([readings(GIB, used * GIB) for used in (1, 2, 2, 2, 3, 2)]) is None
    assert (
        "tpu:1 went from 1.00 GiB to 6.00 GiB" in diagnose_growth([readings(GIB, n * GIB) for n in range(1, 7)]).summary
    )


@pytest.fixture
def read_tpus(monkeypatch):
    """JAX's readings of devices whose `memory_stats` are these, in GiB."""
    from tpu_ray.frameworks.jax import devices

    def tpu(number, stats):
        in_bytes = stats and {name: round(value * GIB) for name, value in stats.items()}
        return SimpleNamespace(platform="tpu", id=number, memory_stats=lambda: in_bytes)

    def read(*stats):
        monkeypatch.setattr(devices.jax, "local_devices", lambda: [tpu(*own) for own in enumerate(stats)])
        return devices.device_memory(0)

    return read


def training(in_use=2.648, **changes):
    """A real device's figures. Its profile had a peak of 29.899 GiB, and its largest free block was 1.347 GiB."""
    stats = {"bytes_in_use": in_use, "bytes_reserved": 27.251}
    return stats | {f"peak_{name}": value for name, value in stats.items()} | {"bytes_limit": 31.246} | changes


@pytest.mark.slow
def test_a_programs_scratch_counts_as_used(read_tpus):
    report = MemoryReport(read_tpus(training()), [ram.HostMemory(GIB, 2 * GIB)])
    metrics = {name: round(value / GIB, 3) for name, value in memory_metrics(report.devices).items()}
    assert metrics["memory/bytes_used"] == metrics["memory/peak_bytes"] == 29.899
    assert metrics["memory/bytes_reserved"] == 27.251
    assert report.table().splitlines()[1].split()[2:] == ["29.90", "GiB", "29.90", "GiB", "31.25", "GiB"]
    assert all("27.25 GiB is reserved" in shown for shown in (report.table(), Readings(report)._repr_html_()))
    with pytest.raises(InputError, match=r"tpu:0 of host 0 has 1\.35 GiB free"):
        measure(SimpleNamespace(read_memory=lambda: report), 2 * GIB)


@pytest.mark.slow
def test_a_peak_stays_within_the_limit_and_figures_may_be_missing(read_tpus):
    apart, plain, silent = read_tpus(training(peak_bytes_in_use=20), {"bytes_in_use": 1, "peak_bytes_in_use": 2}, None)
    assert apart.peak_bytes == apart.bytes_limit
    assert plain == DeviceMemory(0, "tpu:1", GIB, None, 2 * GIB, False)
    assert silent == DeviceMemory(0, "tpu:2", None, None, None, False)


@pytest.mark.slow
def test_scratch_neither_hides_growth_and_imbalance_nor_passes_for_them(read_tpus):
    growing = diagnose_growth([read_tpus(training(2 + n / 10)) for n in range(6)])
    assert "went from 2.00 GiB to 2.50 GiB" in growing.summary
    uneven = diagnose_imbalance(read_tpus(training(1), training(1), training(3)))
    assert "tpu:2 holds 3.00 GiB, and most devices 1.00 GiB" in uneven.summary
    assert diagnose_growth([read_tpus(training(bytes_reserved=n)) for n in range(6)]) is None
    assert diagnose_imbalance(read_tpus(*(training(bytes_reserved=n) for n in (0, 0, 20)))) is None


def test_growth_is_judged_anew_when_the_gang_has_changed_its_size():
    observer, warned = Observer(), []
    observer.warning = warned.append
    watch = MemoryWatch(observer, 1)
    for step in range(1, 12):
        assert warned == []
        watch.add(step, readings(*[step * GIB] * (8 if step < 6 else 4)))
    assert "went from 6.00 GiB to 11.00 GiB" in warned[0].summary


@pytest.mark.parametrize(("text", "expected"), [("64MiB", 2**26), ("1.5 GB", 15 * 10**8), ("2g", 2 * GIB), ("0", 0)])
def test_probe_sizes(text, expected):
    assert parse_probe(text, resolve_slice("v4-8")) == expected


@pytest.mark.parametrize("text", ["lots", "-1MiB", "", "31GiB"])
def test_bad_probes(text):
    with pytest.raises(InputError):
        parse_probe(text, resolve_slice("v4-8"))


def test_host_ram_is_held_against_the_tightest_control_group(tmp_path, monkeypatch):
    for name, text in {"memory.current": "700", "memory.max": "1000", "memory.stat": "inactive_file 200"}.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "memory").symlink_to(tmp_path)
    monkeypatch.setattr(ram, "_CGROUPS", tmp_path)
    assert ram.host_memory() == ram.HostMemory(500, 1000)
