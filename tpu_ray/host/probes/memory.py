"""The host's RAM, as its control group allows it."""

from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from tpu_ray.core.messages import HostMemory

_CGROUPS = Path("/sys/fs/cgroup")


def _counters(file: Path) -> dict[str, int]:
    with suppress(OSError):
        return {name: int(value) for name, value in map(str.split, file.read_text().splitlines())}
    return {}


def _memory_groups(pid: int | str) -> list[Path]:
    """The process's own group first, then those above it: any of them may set the limit."""
    with suppress(OSError):
        entries = [line.split(":", 2) for line in Path(f"/proc/{pid}/cgroup").read_text().splitlines()]
        for controller in ("memory", ""):  # Version 1, then version 2.
            for _, controllers, path in entries:
                if controller in controllers.split(","):
                    own = Path(path.lstrip("/"))
                    return [_CGROUPS / controller / group for group in (own, *own.parents)]
    return []


def host_memory(pid: int | str = "self") -> HostMemory:
    machine = psutil.virtual_memory()
    readings = [HostMemory(machine.total - machine.available, machine.total)]
    for group in _memory_groups(pid):
        for used, limit in (("memory.current", "memory.max"), ("memory.usage_in_bytes", "memory.limit_in_bytes")):
            with suppress(OSError, ValueError):  # No such version, or "max".
                cache = _counters(group / "memory.stat")
                reclaimable = cache.get("total_inactive_file", cache.get("inactive_file", 0))
                readings.append(
                    HostMemory(int((group / used).read_text()) - reclaimable, int((group / limit).read_text()))
                )
    return min(readings, key=lambda reading: reading.bytes_available)


def out_of_memory_kills() -> Counter[Path]:
    """How many processes of this control group the kernel has killed for memory. Only a rise means anything.

    The machine's own count comes last, since it includes other containers.
    """
    files = [group / name for group in _memory_groups("self") for name in ("memory.events", "memory.oom_control")]
    for file in (*files, Path("/proc/vmstat")):
        if "oom_kill" in (counters := _counters(file)):
            return Counter({file: counters["oom_kill"]})
    return Counter()
