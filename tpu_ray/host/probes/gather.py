"""Everything that preflight wants to know of this host. A long variable reaches the driver only once for all hosts."""

import hashlib
import os
import platform
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tpu_ray.diagnosis.facts import HostFacts, Source, Variable
from tpu_ray.host.probes.chips import chip_holders, count_chips, device_files
from tpu_ray.host.probes.packages import inspect_python
from tpu_ray.slices.identity import PLATFORM_VARIABLES, is_listed, variables_from_metadata
from tpu_ray.slices.metadata import MetadataError

_MAX_SENT = 1000

# On a host: what it has held back, by digest.
_held_back: dict[str, str] = {}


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
    try:
        from_metadata, metadata_error = variables_from_metadata(env), None
    except MetadataError as error:
        from_metadata, metadata_error = {}, str(error)
    variables, hidden_metadata = layered(env, user_env, from_metadata)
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
        hidden_metadata=hidden_metadata,
    )


def layered(
    env: Mapping[str, str], user_env: Mapping[str, str], from_metadata: Mapping[str, str]
) -> tuple[dict[str, Variable], frozenset[str]]:
    """The values that count, and the names of those in metadata that don't."""
    variables = {
        name: Variable(value, Source.USER if name in user_env else Source.ENVIRONMENT)
        for name, value in env.items()
        # A runtime never inherits its platform: only the user can choose another than ours.
        if is_listed(name) and (name in user_env or name not in PLATFORM_VARIABLES)
    }
    missing = {name: Variable(value, Source.METADATA) for name, value in from_metadata.items() if not env.get(name)}
    return variables | missing, frozenset(from_metadata.keys() - missing.keys())


@dataclass(frozen=True)
class BriefFacts:
    """A host's facts, with hashes in place of its long variables."""

    facts: HostFacts
    """Its long variables are empty."""
    digests: dict[str, str]
    """Of their values, by name."""


def gather_briefly(*args: Any, **kwargs: Any) -> BriefFacts:
    return hold_back(gather_facts(*args, **kwargs))


def hold_back(facts: HostFacts) -> BriefFacts:
    """Every host has the list of all hosts, so to send long values from each would cost the square of their number."""
    variables, digests = dict(facts.variables), {}
    for name, variable in facts.variables.items():
        if len(variable.value) > _MAX_SENT:
            digest = digests[name] = hashlib.sha256(variable.value.encode(errors="surrogatepass")).hexdigest()
            _held_back[digest] = variable.value
            variables[name] = replace(variable, value="")
    return BriefFacts(replace(facts, variables=variables), digests)


def hand_over(digests: list[str]) -> dict[str, str]:
    return {digest: _held_back[digest] for digest in digests}


def complete(
    briefs: list[BriefFacts], ask: Callable[[Mapping[int, list[str]]], list[dict[str, str]]]
) -> list[HostFacts]:
    """On the driver. `ask` runs `hand_over` on the hosts, with each rank's digests."""
    owners = {digest: brief.facts.rank for brief in briefs for digest in brief.digests.values()}
    wanted = defaultdict(list)
    for digest, rank in owners.items():
        wanted[rank].append(digest)
    values = {digest: value for answer in (ask(wanted) if wanted else ()) for digest, value in answer.items()}

    def completed(brief: BriefFacts) -> HostFacts:
        own = brief.facts.variables
        long = {name: replace(own[name], value=values[digest]) for name, digest in brief.digests.items()}
        return replace(brief.facts, variables=own | long)

    return [completed(brief) for brief in briefs]
