"""Everything that preflight wants to know of this host."""

import os
import platform
import sys
from collections.abc import Mapping

from tpu_ray.diagnosis.facts import HostFacts, Source, Variable
from tpu_ray.host.probes.chips import chip_holders, count_chips, device_files
from tpu_ray.host.probes.packages import inspect_python
from tpu_ray.slices.identity import PLATFORM_VARIABLES, is_listed, variables_from_metadata
from tpu_ray.slices.metadata import MetadataError


def gather_facts(
    rank: int,
    address: str,
    *,
    user_env: Mapping[str, str],
    python: str | None,
    advertised_tpus: float,
    driver_pid: int | None,
) -> HostFacts:
    env = {**os.environ, **user_env}
    variables, metadata_error = _variables(env, user_env)
    files = device_files()
    return HostFacts(
        rank=rank,
        address=address,
        advertised_tpus=advertised_tpus,
        chips=count_chips(),
        device_files=tuple(map(str, files)),
        forbidden_files=tuple(str(path) for path in files if not os.access(path, os.R_OK | os.W_OK)),
        holders=tuple(chip_holders()),
        driver_pid=driver_pid,
        python=inspect_python(os.path.expanduser(python or sys.executable), env),
        actor_python_version=platform.python_version(),
        variables=variables,
        metadata_error=metadata_error,
    )


def _variables(env: Mapping[str, str], user_env: Mapping[str, str]) -> tuple[dict[str, Variable], str | None]:
    variables = {
        name: Variable(value, Source.USER if name in user_env else Source.ENVIRONMENT)
        for name, value in env.items()
        # A runtime never inherits its platform: only the user can choose another than ours.
        if is_listed(name) and (name in user_env or name not in PLATFORM_VARIABLES)
    }
    try:
        from_metadata = variables_from_metadata(env)
    except MetadataError as error:
        return variables, str(error)
    missing = {name: Variable(value, Source.METADATA) for name, value in from_metadata.items() if not env.get(name)}
    return variables | missing, None
