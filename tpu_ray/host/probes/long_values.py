"""Gets long variables to the driver once each.

Every host has the list of all hosts, so sending each copy would take quadratic time and memory.
"""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from tpu_ray.diagnosis.facts import HostFacts
from tpu_ray.host.probes.gather import gather_facts

_LONGEST_SENT = 1000

# On a host: what it has held back, by digest.
_held_back: dict[str, str] = {}


@dataclass(frozen=True)
class BriefFacts:
    facts: HostFacts
    """Its long variables are empty."""
    digests: dict[str, str]
    """Of their values, by name."""


def gather_briefly(*args: Any, **kwargs: Any) -> BriefFacts:
    return hold_back(gather_facts(*args, **kwargs))


def hold_back(facts: HostFacts) -> BriefFacts:
    variables, digests = dict(facts.variables), {}
    for name, variable in facts.variables.items():
        if len(variable.value) > _LONGEST_SENT:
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
