"""What the checks share: their input, and how a thousand hosts' findings become a few."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from tpu_ray.core.errors import Diagnosis, Severity
from tpu_ray.core.redaction import redact
from tpu_ray.core.text import name_hosts, plain
from tpu_ray.diagnosis.facts import HostFacts
from tpu_ray.slices.identity import count_entries
from tpu_ray.slices.shape import SliceShape


@dataclass(frozen=True)
class PodFacts:
    """The input of every check: all hosts' facts, and what was asked for."""

    hosts: list[HostFacts]
    shape: SliceShape
    framework: str | None
    num_slices: int
    emulated: bool
    isolated: bool = False


def error_if(certain: bool) -> Severity:
    return Severity.ERROR if certain else Severity.WARNING


def errors_first(findings: Iterable[Diagnosis]) -> list[Diagnosis]:
    return sorted(findings, key=lambda finding: finding.severity is not Severity.ERROR)


def shorten(value: str, longest: int = 80) -> str:
    """On one line. Secrets are masked before the cut, since half of one would no longer be recognised."""
    shown = " ".join(redact(plain(value[: longest + 1000])).split())
    if len(shown) <= longest:
        return shown
    entries = count_entries(value)
    return f"{shown[:longest]}..." + (f" ({entries} entries)" if entries > 1 else "")


def group_ranks(values: Mapping[int, str]) -> dict[str, list[int]]:
    """The ranks that have each value, commonest value first."""
    groups = defaultdict(list)
    for rank, value in values.items():
        groups[value].append(rank)
    return dict(sorted(groups.items(), key=lambda group: -len(group[1])))


def usual_value(groups: Mapping[str, list[int]]) -> str | None:
    """What more hosts have than anything else. None in a tie, where nobody is the odd one out."""
    most = max(map(len, groups.values()), default=0)
    leaders = [value for value, ranks in groups.items() if len(ranks) == most]
    return leaders[0] if len(leaders) == 1 else None


def odd_ranks(groups: Mapping[str, list[int]], usual: str | None) -> list[int]:
    return sorted(rank for value, ranks in groups.items() if value != usual for rank in ranks)


def merge(findings: Iterable[Diagnosis]) -> list[Diagnosis]:
    """One finding for all hosts with the same complaint. What differs by host belongs in the evidence and the fix."""
    alike = defaultdict(list)
    for finding in findings:
        alike[finding.cause, finding.summary, finding.severity].append(finding)
    return [group[0] if len(group) == 1 else _combine(group) for group in alike.values()]


def _combine(group: list[Diagnosis]) -> Diagnosis:
    first = group[0]
    ranks_by_evidence = defaultdict(list)
    for finding in group:
        ranks_by_evidence[finding.evidence].extend(finding.hosts)
    lines = [f"{name_hosts(ranks)}: {evidence}" for evidence, ranks in ranks_by_evidence.items() if evidence]
    return replace(
        first,
        hosts=sorted({rank for finding in group for rank in finding.hosts}),
        evidence="\n".join(lines),
        fix=first.fix if all(finding.fix == first.fix for finding in group) else f"{first.fix} Likewise for the rest.",
    )
