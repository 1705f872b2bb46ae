"""Every host's variables and their sources, on one screen."""

from collections import defaultdict

from tpu_ray.diagnosis.checks.common import shorten
from tpu_ray.diagnosis.facts import HostFacts
from tpu_ray.slices.identity import LISTED_VARIABLES, parse_number
from tpu_ray.text import ranges

_FROM_TPU7X = ("TPU_PROCESS_ADDRESSES", "TPU_PROCESS_PORT")
_ALWAYS_SHOWN = ("TPU_WORKER_ID", "TPU_WORKER_HOSTNAMES", *_FROM_TPU7X, "TPU_HOST_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS")
_NO_MEGASCALE = "MEGASCALE_*"
_MOST_ROWS = 48
_MOST_ROWS_PER_VARIABLE = 8
_LONGEST_VALUE = 200

Row = tuple[str, str, str, str]


def variables_table(facts: list[HostFacts]) -> str:
    """Hosts that have the same value from the same source share a row."""
    hosts = sorted(facts, key=lambda host: host.rank)
    present = {name for host in hosts for name in host.variables}
    names = [name for name in LISTED_VARIABLES if name in present or name in _ALWAYS_SHOWN]
    names += sorted(name for name in present if name.startswith("MEGASCALE_")) or [_NO_MEGASCALE]
    blocks = [_rows(name, hosts) for name in names]
    for most in range(_MOST_ROWS_PER_VARIABLE, 1, -1):
        rows = [row for block in blocks for row in _cut(block, most)]
        if len(rows) <= _MOST_ROWS:
            break
    rows = [("variable", "hosts", "source", "value"), *_cut(rows, _MOST_ROWS)]
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    return "\n".join(
        "  ".join(cell.ljust(width) for cell, width in zip(row, (*widths, 0), strict=True)).rstrip() for row in rows
    )


def _rows(name: str, hosts: list[HostFacts]) -> list[Row]:
    counts_up = name == "TPU_WORKER_ID" and len(hosts) > _MOST_ROWS_PER_VARIABLE
    groups: dict[tuple[str, str | int], list[int]] = defaultdict(list)
    for host in hosts:
        variable = host.variables.get(name)
        if variable is None:
            groups["-", _absence(name, host, len(hosts))].append(host.rank)
        elif counts_up and (worker_id := parse_number(variable.value)) is not None:
            groups[variable.source, worker_id - host.rank].append(host.rank)
        else:
            groups[variable.source, variable.value or "(empty)"].append(host.rank)
    return [
        (shorten(name), ranges(ranks), source, _value(value, ranks))
        for (source, value), ranks in sorted(groups.items(), key=lambda group: -len(group[1]))
    ]


def _value(value: str | int, ranks: list[int]) -> str:
    """A number stands for worker ids that run along with the ranks, at that distance."""
    return ranges(rank + value for rank in ranks) if isinstance(value, int) else shorten(value, _LONGEST_VALUE)


def _absence(name: str, host: HostFacts, num_hosts: int) -> str:
    if name == _NO_MEGASCALE:
        return "not set (normal; set for the runtime when there are several slices)"
    if name not in _FROM_TPU7X:
        return "not set"
    if "7x" not in (host.value("TPU_ACCELERATOR_TYPE") or ""):
        return "not set (normal before tpu7x)"
    return "not set (normal on a single host)" if num_hosts == 1 else "not set"


def _cut(rows: list[Row], most: int) -> list[Row]:
    return rows if len(rows) <= most else [*rows[: most - 1], ("", "", "", f"and {len(rows) - most + 1} more rows")]
