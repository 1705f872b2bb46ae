"""GCE's warning that this VM is about to go. Nothing in Ray looks for it."""

import os
import re

from tpu_ray.slices.metadata import MetadataError, metadata_address, read_metadata

NOTICE_TIMEOUT_S = 0.5
_PREEMPTED = "instance/preempted"
_MAINTENANCE = "instance/maintenance-event"


def preemption_notice() -> str | None:
    """One quick look. A server that does not answer is no notice."""
    if _look(_PREEMPTED) == "TRUE":
        return f"GCE is preempting this VM ({_PREEMPTED} is TRUE)"
    return None


def maintenance_notice() -> str | None:
    event = _look(_MAINTENANCE)
    if event != "NONE" and re.fullmatch(r"[A-Z_]{1,64}", event):
        return f"GCE has announced maintenance of this VM ({_MAINTENANCE} is {event})"
    return None


def notice_values() -> dict[str, str] | None:
    """What the keys that announce it say now. None where there is no server to ask."""
    if metadata_address(os.environ) is None:
        return None
    return {key: value for key in (_PREEMPTED, _MAINTENANCE) if (value := _look(key))}


def _look(key: str) -> str:
    try:
        return read_metadata([key], os.environ, NOTICE_TIMEOUT_S).get(key, "")
    except MetadataError:
        return ""
