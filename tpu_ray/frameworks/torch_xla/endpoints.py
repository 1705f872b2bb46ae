"""Lets torch_xla read GCE's newer list of endpoints. It expects `name:id:ip`, and raises IndexError on bare names."""

from torch_xla._internal import tpu

from tpu_ray.slices.identity import parse_endpoints

_theirs = tpu.get_worker_ips


def accept_bare_endpoints() -> None:
    """It takes the list from a variable only with TPU_SKIP_MDS_QUERY, which would cut libtpu off from metadata too."""
    tpu.get_worker_ips = _worker_addresses


def _worker_addresses() -> list[str]:
    if tpu._using_env_vars():
        return list(_theirs())
    addresses = parse_endpoints(tpu._get_metadata("worker-network-endpoints"))
    return addresses if len(addresses) > 1 else ["localhost"]
