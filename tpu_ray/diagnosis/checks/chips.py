"""The chips are there, have a driver, and are free."""

import json
from collections.abc import Iterator

from tpu_ray.core.errors import Cause, Diagnosis, Severity
from tpu_ray.diagnosis.checks.common import PodFacts, error_if
from tpu_ray.diagnosis.facts import Holder, HostFacts
from tpu_ray.slices.pci import files_per_chip


def check_tpu_count(pod: PodFacts) -> Iterator[Diagnosis]:
    shape = pod.shape
    expected = shape.chips_per_host
    for host in pod.hosts:
        if not host.chips and not host.device_files:
            yield Diagnosis(
                Cause.NO_TPU_DRIVER,
                f"Ray lists a {shape.name} host on a machine where no TPU chip can be seen.",
                "Look with `lspci -d 1ae0:`. Start Ray on the TPU VM itself, or in a container that has its chips. "
                f"To work without a TPU, run `tpu-ray emulate {shape.name}`.",
                hosts=[host.rank],
                evidence=f"Ray has TPU: {host.advertised_tpus:g}; there is no chip on the PCI bus and no device file",
                alternatives=[Cause.BAD_ENVIRONMENT],
                severity=error_if(pod.framework is not None),
            )
        elif 0 < host.chips < expected:
            yield Diagnosis(
                Cause.HARDWARE_FAULT,
                f"A {shape.name} host has {expected} chips, but fewer are on the PCI bus.",
                f"Look with `lspci -d 1ae0:` on host {host.rank}. If the slice is a {shape.name}, recreate it.",
                hosts=[host.rank],
                evidence=f"{host.chips} of {expected} chips",
                alternatives=[Cause.BAD_ENVIRONMENT],
            )
        # Ray counts chips or devices, depending on who started it. A container may see chips that are not its own.
        elif host.advertised_tpus not in (expected, shape.devices_per_host, len(host.device_files)):
            yield Diagnosis(
                Cause.BAD_ENVIRONMENT,
                f"Ray's TPU count does not fit the {expected} chips of a {shape.name} host. A gang takes the whole "
                "host regardless, but other Ray tasks will get the wrong chips or never be scheduled.",
                f"Start Ray there with `--resources='{json.dumps({'TPU': expected})}'`, or leave TPU out of the "
                "node's resources so that Ray counts the chips.",
                hosts=[host.rank],
                evidence=f"Ray has TPU: {host.advertised_tpus:g}",
                severity=Severity.WARNING,
            )


def check_device_files(pod: PodFacts) -> Iterator[Diagnosis]:
    generation = pod.shape.generation.name
    for host in pod.hosts:
        needed = min(host.chips, pod.shape.chips_per_host) * files_per_chip(generation)
        if len(host.device_files) < needed:
            yield Diagnosis(
                Cause.NO_TPU_DRIVER,
                "Chips on the PCI bus have no device file: the VM's image lacks their driver, "
                "or the container was not given them.",
                f"Recreate the VM from an image made for {generation} (`gcloud compute tpus tpu-vm versions list "
                "--zone=ZONE`). Run Docker with `--privileged`; on GKE, request `google.com/tpu`.",
                hosts=[host.rank],
                evidence=f"{host.chips} chips; {len(host.device_files)} of {needed} files in /dev/accel* or /dev/vfio",
                alternatives=[Cause.HARDWARE_FAULT] if host.device_files else [],
            )
        elif len(host.device_files) - len(host.forbidden_files) < needed:
            yield Diagnosis(
                Cause.BAD_ENVIRONMENT,
                "The user that runs Ray may not open the chips' device files.",
                f"On host {host.rank}, run `sudo chown $USER {' '.join(host.forbidden_files)}` as that user.",
                hosts=[host.rank],
                evidence=f"no read and write access to {host.forbidden_files[0]}",
            )


def check_chips_free(pod: PodFacts) -> Iterator[Diagnosis]:
    for host in pod.hosts:
        # A container may have more chips than its slice, and the holder may be on the others.
        shared = len(host.device_files) > pod.shape.chips_per_host * files_per_chip(pod.shape.generation.name)
        for holder in host.holders:
            yield held_by(holder, host, error_if(not shared))


def held_by(holder: Holder, host: HostFacts, severity: Severity = Severity.ERROR) -> Diagnosis:
    where = f"on host {host.rank} ({host.address})"
    if holder.pid is None:
        summary = "Another process holds the chips."
        fix = f"Find it with `sudo lsof -w {holder.device}` {where}, outside any container."
    elif holder.pid == host.driver_pid:
        summary = "The chips are held by your driver, the very program that asks for the slice."
        fix = (
            "Keep the driver off the chips: restart it after `export JAX_PLATFORMS=cpu PJRT_DEVICE=CPU`, "
            "and use devices only in functions that the gang runs."
        )
    else:
        summary = "Another process holds the chips."
        fix = (
            f"Wait for it or, if it is yours to stop, run `kill {holder.pid}` {where}. "
            "Deleting the lock file frees nothing."
        )
    return Diagnosis(Cause.DEVICE_BUSY, summary, fix, hosts=[host.rank], evidence=str(holder), severity=severity)
