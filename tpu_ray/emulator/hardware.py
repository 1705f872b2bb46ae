"""What an emulated host has in place of chips: a TPU VM's /sys and /dev, and GKE's variables."""

from pathlib import Path

from tpu_ray.slices.identity import LIBTPU_PORT
from tpu_ray.slices.pci import DEVICE_IDS, GOOGLE_VENDOR, files_per_chip
from tpu_ray.slices.shape import SliceShape

_GOOGLE_NIC = "0x0042"
_SUBSYSTEMS = {"v2": "0x004e", "v3": "0x004f"}
_HAVE_ACCEL_FILES = ("v2", "v3", "v4")
_FIRST_SLOT = 4


def install_chips(root: Path, shape: SliceShape) -> None:
    """Writes one host's hardware below `root`, where the probes find it through TPU_RAY_HOST_ROOT."""
    generation = shape.generation.name
    addresses = [
        f"0000:00:{_FIRST_SLOT + chip:02x}.{function}"
        for chip in range(shape.chips_per_host)
        for function in range(files_per_chip(generation))
    ]
    # The NIC takes group 0, so a group's number is not a chip's index.
    _add_function(root, "0000:00:03.0", _GOOGLE_NIC, "0x0058", group=0)
    for index, address in enumerate(addresses):
        _add_function(root, address, DEVICE_IDS[generation], _SUBSYSTEMS.get(generation, "0x0000"), group=index + 1)
    if generation in _HAVE_ACCEL_FILES:
        files = [f"accel{index}" for index in range(len(addresses))]
    else:
        files = ["vfio/vfio", *(f"vfio/{group}" for group in range(1, len(addresses) + 1))]
    for name in files:
        _write(root / "dev" / name, "")


def host_variables(shape: SliceShape, slice_name: str, worker_id: int) -> dict[str, str]:
    """What GKE and the KubeRay webhook would give this host."""
    host_bounds, chip_bounds = (",".join(map(str, sides)) for sides in (shape.host_bounds, shape.chips_per_host_bounds))
    variables = {
        "TPU_SKIP_MDS_QUERY": "true",
        "TPU_NAME": slice_name,
        "TPU_WORKER_ID": str(worker_id),
        "TPU_ACCELERATOR_TYPE": shape.accelerator_type,
        "TPU_TOPOLOGY": shape.topology_name,
        "TPU_WORKER_HOSTNAMES": ",".join(["127.0.0.1"] * shape.hosts),
        "TPU_HOST_BOUNDS": host_bounds,
        "HOST_BOUNDS": host_bounds,
        "TPU_CHIPS_PER_HOST_BOUNDS": chip_bounds,
        "CHIPS_PER_HOST_BOUNDS": chip_bounds,
    }
    if shape.generation.name == "tpu7x" and shape.hosts > 1:
        variables["TPU_PROCESS_ADDRESSES"] = ",".join([f"127.0.0.1:{LIBTPU_PORT}"] * shape.hosts)
        variables["TPU_PROCESS_PORT"] = str(LIBTPU_PORT)
    return variables


def _add_function(root: Path, address: str, device: str, subsystem: str, group: int) -> None:
    folder = root / "sys/bus/pci/devices" / address
    for name, value in (("vendor", GOOGLE_VENDOR), ("device", device), ("subsystem_device", subsystem)):
        _write(folder / name, f"{value}\n")
    member = root / f"sys/kernel/iommu_groups/{group}/devices" / address
    member.parent.mkdir(parents=True, exist_ok=True)
    member.unlink(missing_ok=True)
    member.symlink_to(f"../../../../bus/pci/devices/{address}")


def _write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
