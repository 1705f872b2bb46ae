"""Preflight's checks. An error is something that can't work; whatever a healthy pod might show only warns.

Start here. Each check takes a `common.PodFacts` and yields findings; `chips.py` has the simplest.
"""

from collections.abc import Collection
from dataclasses import replace

from tpu_ray.core.errors import Diagnosis
from tpu_ray.diagnosis.checks.chips import check_chips_free, check_device_files, check_tpu_count
from tpu_ray.diagnosis.checks.common import PodFacts, errors_first, merge
from tpu_ray.diagnosis.checks.pins import check_pins
from tpu_ray.diagnosis.checks.stale import stale_variables
from tpu_ray.diagnosis.checks.table import variables_table
from tpu_ray.diagnosis.checks.variables import check_variables
from tpu_ray.diagnosis.checks.versions import check_packages, check_versions
from tpu_ray.diagnosis.facts import HostFacts
from tpu_ray.slices.shape import SliceShape

__all__ = ["CHECKS", "run_checks", "stale_variables", "variables_table"]

# From the hardware up, so that a cause comes before its effects.
_ON_FACTS = {
    "tpu_count": check_tpu_count,
    "device_files": check_device_files,
    "chips_free": check_chips_free,
    "packages": check_packages,
    "versions": check_versions,
    "pins": check_pins,
    "variables": check_variables,
}
CHECKS = (*_ON_FACTS, "network")


def run_checks(
    facts: list[HostFacts],
    shape: SliceShape,
    *,
    framework: str | None,
    num_slices: int,
    emulated: bool,
    skip: Collection[str],
    isolated: bool = False,
) -> list[Diagnosis]:
    """Every check but the network's, which needs the hosts to dial each other first."""
    pod = PodFacts(sorted(facts, key=lambda host: host.rank), shape, framework, num_slices, emulated, isolated)
    return errors_first(
        replace(finding, check=name)
        for name, check in _ON_FACTS.items()
        if name not in skip
        for finding in merge(check(pod))
    )
