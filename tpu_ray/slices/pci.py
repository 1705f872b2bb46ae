"""Which TPU chips are on a machine's PCI bus."""

import os
from pathlib import Path

HOST_ROOT_VARIABLE = "TPU_RAY_HOST_ROOT"
GOOGLE_VENDOR = "0x1ae0"
# Google's NIC and NVMe have the same vendor, so only the device id tells a chip from them.
DEVICE_IDS = {
    "v2": "0x0027",
    "v3": "0x0027",
    "v4": "0x005e",
    "v5e": "0x0063",
    "v5p": "0x0062",
    "v6e": "0x006f",
    "tpu7x": "0x0076",
}


def host_root() -> Path:
    """The folder that holds this host's /sys and /dev."""
    return Path(os.environ.get(HOST_ROOT_VARIABLE) or "/").resolve()


def files_per_chip(generation: str) -> int:
    """A tpu7x chip is two PCI functions, each with a device file of its own."""
    return 2 if generation == "tpu7x" else 1


def google_functions(root: Path) -> dict[str, str]:
    """The device id of each function that Google made, by PCI address."""
    functions = {}
    for entry in root.glob("sys/bus/pci/devices/*"):
        try:
            vendor, device = ((entry / name).read_text().strip() for name in ("vendor", "device"))
        except OSError:
            continue
        if vendor == GOOGLE_VENDOR:
            functions[entry.name] = device
    return functions


def tpu_functions(root: Path) -> dict[str, str]:
    return {address: device for address, device in google_functions(root).items() if device in DEVICE_IDS.values()}
