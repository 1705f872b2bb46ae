"""Readings as a table in text or HTML, as JSON and as metrics."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tpu_ray.core.markup import Bar, Cell, table
from tpu_ray.core.messages import DeviceMemory, HostMemory
from tpu_ray.core.text import SCREEN_ROWS, columns, size

_FIELDS = ("bytes_used", "peak_bytes", "bytes_limit")
# Past these, metrics have only the slice's figures, and a table the fullest hosts. JSON always has everything.
_MAX_DEVICES = 32
_MAX_HOSTS = 16
_ROWS_OF_TITLES_AND_NOTES = 4
_MAX_HTML_ROWS = 16
_EMULATED = "Emulated: the bytes of live arrays on the CPU, against this TPU generation's usable HBM."


def _total(values: Iterable[int | None]) -> int | None:
    """Unknown if any part is."""
    known = list(values)
    return None if None in known else sum(value or 0 for value in known)


def totals(readings: Sequence[DeviceMemory]) -> dict[str, int | None]:
    return {name: _total(getattr(reading, name) for reading in readings) for name in _FIELDS}


def _reserved(readings: Sequence[DeviceMemory]) -> int | None:
    return _total(reading.bytes_reserved for reading in readings)


def _notes_on(readings: Sequence[DeviceMemory]) -> list[str]:
    if any(reading.emulated for reading in readings):
        return [_EMULATED]
    reserved = _reserved(readings)
    return [f"Of all that is used, {size(reserved)} is reserved as scratch for programs."] if reserved else []


def by_host(readings: Sequence[DeviceMemory]) -> dict[int, list[DeviceMemory]]:
    hosts = defaultdict(list)
    for reading in readings:
        hosts[reading.rank].append(reading)
    return hosts


def memory_metrics(readings: Sequence[DeviceMemory]) -> dict[str, float]:
    metrics = {f"memory/{name}": value for name, value in totals(readings).items()}
    metrics["memory/bytes_reserved"] = _reserved(readings)
    if metrics["memory/bytes_used"] is not None:
        metrics["memory/fullest_device_bytes"] = max(reading.bytes_used or 0 for reading in readings)
    if len(readings) <= _MAX_DEVICES:
        for rank, own in by_host(readings).items():
            metrics |= {f"memory/host{rank}/device{index}_bytes": r.bytes_used for index, r in enumerate(own)}
    return {name: value for name, value in metrics.items() if value is not None}


@dataclass(frozen=True)
class Probe:
    """The readings before and during a test allocation."""

    num_bytes: int
    before: list[DeviceMemory]
    during: list[DeviceMemory]


@dataclass(frozen=True)
class MemoryReport:
    """The memory of every device and host at one time."""

    devices: list[DeviceMemory]
    """After the probe, if there was one."""
    ram: list[HostMemory]
    probe: Probe | None = None

    @property
    def emulated(self) -> bool:
        return any(reading.emulated for reading in self.devices)

    def to_json(self) -> dict[str, Any]:
        hosts = [
            {"rank": rank, **totals(own), "ram": asdict(self.ram[rank])} for rank, own in by_host(self.devices).items()
        ]
        devices = [asdict(reading) for reading in self.devices]
        probe = self.probe and {
            "bytes": self.probe.num_bytes,
            "before": [asdict(reading) for reading in self.probe.before],
            "during": [asdict(reading) for reading in self.probe.during],
            "after": devices,
        }
        return {
            "emulated": self.emulated,
            "devices": devices,
            "hosts": hosts,
            "total": totals(self.devices),
            "probe": probe,
        }

    def table(self, *, whole: bool = False) -> str:
        moments = [self.probe.before, self.probe.during, self.devices] if self.probe else [self.devices]
        grouped = [by_host(moment) for moment in moments]

        def row(host: object, device: str, parts: Sequence[Sequence[DeviceMemory]], ram: str = "") -> list[str]:
            last = totals(parts[-1])
            used = [size(totals(part)["bytes_used"]) for part in parts]
            return [str(host), device, *used, size(last["peak_bytes"]), size(last["bytes_limit"]), ram]

        used_titles = ["before", "during", "after"] if self.probe else ["used"]
        rows = [["host", "device", *used_titles, "peak", "limit", "host RAM"]]
        fullest = sorted(grouped[-1], key=lambda rank: -(totals(grouped[-1][rank])["bytes_used"] or 0))
        shown = sorted(fullest if whole else fullest[:_MAX_HOSTS])
        by_device = whole or len(self.devices) + len(fullest) + _ROWS_OF_TITLES_AND_NOTES <= SCREEN_ROWS
        for rank in shown:
            own = [moment[rank] for moment in grouped]
            if by_device:
                rows += [row(rank, device[0].device, [[r] for r in device]) for device in zip(*own, strict=True)]
            rows.append(
                row(rank, "all", own, f"{size(self.ram[rank].bytes_used)} of {size(self.ram[rank].bytes_limit)}")
            )
        rows.append(row("all", f"{len(self.devices)} devices", moments))
        notes = [f"The {len(shown)} fullest of {len(fullest)} hosts are shown."] if len(shown) < len(fullest) else []
        if self.probe:
            notes.append(f"The probe put {size(self.probe.num_bytes)} on every device, and read it back intact.")
        return "\n".join([columns(rows), *notes, *_notes_on(self.devices)])


class Readings(list[DeviceMemory]):
    """What `gang.memory()` gives: a list that also has the totals, and prints as a table."""

    def __init__(self, report: MemoryReport) -> None:
        super().__init__(report.devices)
        self._report = report
        summed = report.to_json()
        self.hosts: list[dict[str, Any]] = summed["hosts"]
        self.total: dict[str, int | None] = summed["total"]

    def __str__(self) -> str:
        return self._report.table()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _repr_html_(self) -> str:
        """A row for each device, or on a larger slice for each host, or for the fullest hosts."""
        hosts, notes = by_host(self), []
        if len(self) <= _MAX_HTML_ROWS:
            rows = [_html_row(str(reading.rank), reading.device, [reading]) for reading in self]
        else:
            fullest = sorted(hosts, key=lambda rank: -sum(reading.bytes_used or 0 for reading in hosts[rank]))
            shown = sorted(fullest[:_MAX_HTML_ROWS])
            rows = [_html_row(str(rank), f"{len(hosts[rank])} devices", hosts[rank]) for rank in shown]
            if len(shown) < len(hosts):
                notes.append(f"The {len(shown)} fullest of {len(hosts)} hosts are shown.")
        rows.append(_html_row("all", f"{len(self)} devices", self))
        notes += _notes_on(self)
        return table("Device memory", rows, ["host", "device", "used", "peak", "limit", "full"], notes)


def _html_row(host: str, device: str, readings: Sequence[DeviceMemory]) -> list[Cell]:
    used, peak, limit = totals(readings).values()
    return [host, device, size(used), size(peak), size(limit), Bar(used / limit) if used is not None and limit else ""]
