"""Checks on a started gang's devices: that they are one machine, and what their memory holds."""

import re
from dataclasses import replace

from tpu_ray.core.errors import Cause, Diagnosis, GangError, InputError
from tpu_ray.core.messages import DeviceMemory, HostMemory
from tpu_ray.core.text import size
from tpu_ray.diagnosis.memory_report import MemoryReport, Probe, by_host
from tpu_ray.gang.controller import GangController
from tpu_ray.runtime.context import hold_probe, sum_of_ranks
from tpu_ray.slices.shape import SliceShape


def prove_collective(gang: GangController) -> str:
    """Runs one collective over every device. Returns a line that says what was shown."""
    live, hosts = gang.slices[0], gang.num_hosts
    expected = live.shape.devices_per_host * hosts * (hosts + 1) // 2
    sums = gang.submit(sum_of_ranks, own_deadline="init_s").result()
    if wrong := [rank for rank, found in enumerate(sums) if found != expected]:
        raise GangError(
            Diagnosis(
                Cause.HOSTS_INDEPENDENT,
                f"a sum over all devices came to {sums[wrong[0]]}, not {expected}",
                "Run `tpu-ray doctor`, and unset variables that cut a host out of its slice.",
                wrong,
                alternatives=[Cause.HARDWARE_FAULT],
            )
        )
    platform = "emulated" if live.emulated else "TPU"
    return f"{hosts} host(s) agree on {gang.spec.num_devices} {platform} devices; a sum over all of them is {expected}"


def parse_probe(text: str, shape: SliceShape) -> int:
    """Bytes, from '64MiB', '1.5 GB' or '0'."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", text.strip().lower(), re.ASCII)
    if not match:
        raise InputError(f"{text!r} is not a size. Write the probe as 64MiB or 2GB.")
    # A bare letter is binary, as in `ulimit` and `docker`.
    base = 1000 if not match[3] and text.strip().lower().endswith("b") else 1024
    num_bytes = int(float(match[1]) * base ** ("kmgt".index(match[2]) + 1 if match[2] else 0))
    if num_bytes > shape.hbm_bytes_per_device:
        limit = size(shape.hbm_bytes_per_device)
        raise InputError(f"A probe of {size(num_bytes)} can't fit: a device of {shape.name} has {limit}.")
    return num_bytes


def measure(gang: GangController, probe_bytes: int = 0) -> MemoryReport:
    before = gang.read_memory()
    if not probe_bytes:
        return before
    _refuse_unless_it_fits(probe_bytes, before.devices, before.ram)
    outcomes = gang.run(hold_probe, probe_bytes)
    if faulty := {rank: names for rank, (_, names) in enumerate(outcomes) if names}:
        summary = f"{', '.join(faulty[min(faulty)])} did not read back what the probe wrote"
        raise GangError(Diagnosis(Cause.HARDWARE_FAULT, summary, "Recreate the slice.", list(faulty)))
    during = [reading for host, _ in outcomes for reading in host]
    return replace(gang.read_memory(), probe=Probe(probe_bytes, before.devices, during))


def _refuse_unless_it_fits(num_bytes: int, devices: list[DeviceMemory], ram: list[HostMemory]) -> None:
    for reading in devices:
        if reading.bytes_limit is not None and num_bytes > (free := reading.bytes_limit - (reading.bytes_used or 0)):
            where = f"{reading.device} of host {reading.rank}"
            raise InputError(f"A probe of {size(num_bytes)} can't fit: {where} has {size(free)} free.")
    # Emulated devices all draw on one machine's RAM, and checking the pattern may take a second copy.
    needed = 2 * num_bytes * len(devices)
    if devices[0].emulated and needed > ram[0].bytes_available:
        raise InputError(
            f"A probe of {size(num_bytes)} can't fit: on {len(by_host(devices))} emulated hosts it may take "
            f"{size(needed)} of this machine's memory, and {size(ram[0].bytes_available)} is available."
        )
