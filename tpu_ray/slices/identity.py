"""The variables that tell a host its place in a slice, and their formats. A parser gives None for a malformed value."""

import ipaddress
import re
from collections.abc import Mapping
from functools import lru_cache

from tpu_ray.core.redaction import is_secret_name
from tpu_ray.slices.metadata import read_metadata

LIBTPU_PORT = 8471
MEGASCALE_PORT = 8081

HOST_BOUNDS = ("TPU_HOST_BOUNDS", "TPU_PROCESS_BOUNDS", "HOST_BOUNDS")
CHIP_BOUNDS = ("TPU_CHIPS_PER_HOST_BOUNDS", "TPU_CHIPS_PER_PROCESS_BOUNDS", "CHIPS_PER_HOST_BOUNDS")
VISIBLE_CHIPS = ("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES")
PLATFORM_VARIABLES = ("JAX_PLATFORMS", "PJRT_DEVICE")
LIBRARY_PATHS = ("TPU_LIBRARY_PATH", "PTXLA_TPU_LIBRARY_PATH")
COMPILER_FLAGS = ("LIBTPU_INIT_ARGS", "XLA_FLAGS")
LISTED_VARIABLES = (
    "TPU_WORKER_ID",
    "TPU_WORKER_HOSTNAMES",
    "TPU_PROCESS_ADDRESSES",
    "TPU_PROCESS_PORT",
    *HOST_BOUNDS,
    *CHIP_BOUNDS,
    "TPU_NAME",
    "TPU_ACCELERATOR_TYPE",
    "TPU_TOPOLOGY",
    "TPU_SKIP_MDS_QUERY",
    "CLOUD_TPU_TASK_ID",
    *VISIBLE_CHIPS,
    *PLATFORM_VARIABLES,
    *LIBRARY_PATHS,
    *COMPILER_FLAGS,
)

_ATTRIBUTES = {
    "agent-worker-number": "TPU_WORKER_ID",
    "worker-network-endpoints": "TPU_WORKER_HOSTNAMES",
    "accelerator-type": "TPU_ACCELERATOR_TYPE",
    "instance-id": "TPU_NAME",
}
_UNPREFIXED_IN_TPU_ENV = ("WORKER_ID", "ACCELERATOR_TYPE", "TOPOLOGY", "HOST_BOUNDS", "CHIPS_PER_HOST_BOUNDS")
_HOSTNAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}")
# All hosts of a slice have the same long lists: parsing each copy would take quadratic time.
_once_per_list = lru_cache(maxsize=16)


def is_listed(name: str) -> bool:
    """Only these variables are ever reported, so that no secret is."""
    return name in LISTED_VARIABLES or (name.startswith("MEGASCALE_") and not is_secret_name(name))


def variables_from_metadata(env: Mapping[str, str]) -> dict[str, str]:
    """A GCE VM's identity, under the names that GKE would give it. Raises MetadataError."""
    folder = "instance/attributes/"
    found = read_metadata([folder + key for key in (*_ATTRIBUTES, "tpu-env")], env)
    variables = {
        f"TPU_{key}" if key in _UNPREFIXED_IN_TPU_ENV else key: value
        for key, value in parse_tpu_env(found.get(folder + "tpu-env", "")).items()
    }
    variables |= {name: found[folder + key] for key, name in _ATTRIBUTES.items() if folder + key in found}
    if endpoints := variables.get("TPU_WORKER_HOSTNAMES"):
        variables["TPU_WORKER_HOSTNAMES"] = ",".join(parse_endpoints(endpoints))
    return {name: value for name, value in variables.items() if value and is_listed(name)}


def parse_tpu_env(text: str) -> dict[str, str]:
    """One `KEY: 'value'` a line. Other lines are passed over."""
    pairs = (line.partition(":") for line in text.split("\n"))
    return {key.strip(): value.strip().strip("'") for key, colon, value in pairs if colon and key.strip()}


def parse_endpoints(text: str) -> list[str]:
    """Each worker's address, from either `name:id:ip` or a bare host name."""
    entries = (entry.strip() for entry in text.split(","))
    return [entry if _is_host(entry) else entry.split(":", 2)[-1] for entry in entries]


def parse_number(text: str) -> int | None:
    return int(text) if re.fullmatch(r"[0-9]{1,9}", text) else None


def parse_port(text: str) -> int | None:
    port = parse_number(text)
    return port if port and port < 2**16 else None


def parse_numbers(text: str, separator: str = ",") -> tuple[int, ...] | None:
    """Bounds ('2,2,1'), a topology ('2x2x4') or a list of chips."""
    parts = [parse_number(part.strip()) for part in text.split(separator)]
    return None if None in parts else tuple(part for part in parts if part is not None)


@_once_per_list
def parse_hostnames(text: str) -> tuple[str, ...] | None:
    hosts = tuple(entry.strip() for entry in text.split(","))
    return hosts if all(map(_is_host, hosts)) else None


@_once_per_list
def parse_addresses(text: str) -> tuple[tuple[str, int], ...] | None:
    """A list of host:port."""
    addresses = []
    for entry in text.split(","):
        host, _, digits = entry.strip().rpartition(":")
        host = host.removeprefix("[").removesuffix("]")
        if not (port := parse_port(digits)) or not _is_host(host):
            return None
        addresses.append((host, port))
    return tuple(addresses)


@_once_per_list
def count_entries(text: str) -> int:
    return text.count(",") + 1


@_once_per_list
def has_repeats(text: str) -> bool:
    entries = text.split(",")
    return len(set(entries)) < len(entries)


def is_loopback(address: str) -> bool:
    try:
        return ipaddress.ip_address(address).is_loopback
    except ValueError:
        return address == "localhost"


def _is_host(text: str) -> bool:
    if _HOSTNAME.fullmatch(text):
        return True
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return "%" not in text
