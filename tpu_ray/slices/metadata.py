"""Reads GCE's metadata server, and only on a machine that should have one."""

import http.client
from collections.abc import Mapping, Sequence
from contextlib import closing
from http import HTTPStatus
from pathlib import Path

from tpu_ray.core.parallel import at_once
from tpu_ray.slices.pci import host_root, tpu_functions

GCE_ADDRESS = "169.254.169.254"
METADATA_TIMEOUT_S = 1.0
_MAX_VALUE_BYTES = 2**20


class MetadataError(OSError):
    """The server should be there, but gave no usable answer in time."""


def metadata_address(env: Mapping[str, str]) -> str | None:
    """None where there is nobody to ask: off a TPU VM, on an emulated host, and on GKE."""
    if explicit := env.get("GCE_METADATA_IP"):
        return explicit
    if "TPU_SKIP_MDS_QUERY" in env or host_root() != Path("/") or not tpu_functions(Path("/")):
        return None
    return GCE_ADDRESS


def read_metadata(keys: Sequence[str], env: Mapping[str, str], timeout_s: float = METADATA_TIMEOUT_S) -> dict[str, str]:
    """The values of keys such as 'instance/preempted'. One that the server lacks is left out."""
    address = metadata_address(env)
    if address is None:
        return {}
    answers = at_once(lambda key: _get(address, key, timeout_s), keys, timeout_s)
    for key in keys:
        answer = answers.get(key, TimeoutError(f"no answer in {timeout_s:g} s"))
        if isinstance(answer, Exception):
            raise MetadataError(f"reading {key} from {address}: {answer}")
    return {key: answer.strip() for key, answer in answers.items() if isinstance(answer, str)}


def _get(address: str, key: str, timeout_s: float) -> str | Exception | None:
    # http.client knows neither proxies nor redirects, so the request goes to this address and no other.
    try:
        with closing(http.client.HTTPConnection(address, timeout=timeout_s)) as connection:
            connection.request("GET", f"/computeMetadata/v1/{key}", headers={"Metadata-Flavor": "Google"})
            with connection.getresponse() as response:
                if response.status == HTTPStatus.NOT_FOUND:
                    return None
                if response.status != HTTPStatus.OK:
                    return OSError(f"HTTP status {response.status}")
                return response.read(_MAX_VALUE_BYTES).decode(errors="replace")
    except (OSError, ValueError, OverflowError, http.client.HTTPException) as error:
        return error
