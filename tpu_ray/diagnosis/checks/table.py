"""Every host's variables and their sources, on one screen."""

import sys
from collections import defaultdict

from tpu_ray.core.text import SCREEN_COLUMNS, SCREEN_ROWS, fitted, height, ranges
from tpu_ray.diagnosis.checks.common import shorten
from tpu_ray.diagnosis.facts import HostFacts, Source
from tpu_ray.slices.identity import LISTED_VARIABLES, parse_number
from tpu_ray.slices.wiring import JOINS_SLICES

_FROM_TPU7X = ("TPU_PROCESS_ADDRESSES", "TPU_PROCESS_PORT")
_ALWAYS_SHOWN = ("TPU_WORKER_ID", "TPU_WORKER_HOSTNAMES", *_FROM_TPU7X, "TPU_HOST_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS")
_NO_MEGASCALE = "MEGASCALE_*"
_MAX_ROWS_PER_VARIABLE = 8
_MAX_VALUE = 200
_MAX_RANGES = 2
_WIDEST_COLUMN = 32
_WHOLE = "`tpu-ray doctor --json` and a run's variables.txt have every row in full."

Group = tuple[str, str | int, list[int]]
"""A source, a value and the ranks that have it. A number stands for worker ids at that distance from the ranks."""


def variables_table(facts: list[HostFacts], *, whole: bool = False) -> str:
    """Hosts that have the same value from the same source share a row."""
    hosts = sorted(facts, key=lambda host: host.rank)
    present = {name for host in hosts for name in host.variables}
    names = [name for name in LISTED_VARIABLES if name in present or name in _ALWAYS_SHOWN]
    names += sorted(name for name in present if name.startswith("MEGASCALE_")) or [_NO_MEGASCALE]
    blocks = {shorten(name): _groups(name, hosts) for name in names}
    if whole:
        return _table(blocks, len(hosts), sys.maxsize, len(hosts))
    table = _table(blocks, _MAX_ROWS_PER_VARIABLE + 1, _MAX_VALUE, _MAX_RANGES)
    if height(table) <= SCREEN_ROWS:
        return table
    for most in range(_MAX_ROWS_PER_VARIABLE, 0, -1):
        if height(table := _table(blocks, most, SCREEN_COLUMNS // 4, _MAX_RANGES)) < SCREEN_ROWS:
            break
    return f"{fitted(table, SCREEN_ROWS - 1, '[{} more rows]')}\n{_WHOLE}"


def _groups(name: str, hosts: list[HostFacts]) -> list[Group]:
    counts_up = name == "TPU_WORKER_ID" and len(hosts) > _MAX_ROWS_PER_VARIABLE
    groups: dict[tuple[str, str | int], list[int]] = defaultdict(list)
    for host in hosts:
        variable = host.variables.get(name)
        if variable is None:
            groups["-", _absence(name, host, len(hosts))].append(host.rank)
        elif counts_up and (worker_id := parse_number(variable.value)) is not None:
            groups[str(variable.source), worker_id - host.rank].append(host.rank)
        elif name in JOINS_SLICES and variable.source is Source.METADATA:
            groups[str(variable.source), f"{variable.value} (replaced for the runtime)"].append(host.rank)
        else:
            groups[str(variable.source), variable.value or "(empty)"].append(host.rank)
    return sorted(((*key, ranks) for key, ranks in groups.items()), key=lambda group: -len(group[2]))


def _table(blocks: dict[str, list[Group]], most_rows: int, longest: int, most_ranges: int) -> str:
    rows = [("variable", "hosts", "source", "value")]
    for name, groups in blocks.items():
        shown = groups if len(groups) <= most_rows else groups[: most_rows - 1]
        for source, value, ranks in shown:
            if isinstance(value, int):
                value = ranges([rank + value for rank in ranks], most_ranges)
            rows.append((name, ranges(ranks, most_ranges), source, shorten(value, longest)))
        if rest := groups[len(shown) :]:
            others = [rank for _, _, ranks in rest for rank in ranks]
            rows.append((name, ranges(others, most_ranges), "", f"{len(rest)} different values"))
    widths = [min(_WIDEST_COLUMN, max(len(row[column]) for row in rows)) for column in range(3)]
    return "\n".join("  ".join(map(str.ljust, row, (*widths, 0))).rstrip() for row in rows)


def _absence(name: str, host: HostFacts, num_hosts: int) -> str:
    if name == _NO_MEGASCALE:
        return "not set (normal; set for the runtime when there are several slices)"
    if name not in _FROM_TPU7X:
        return "not set"
    if "7x" not in (host.value("TPU_ACCELERATOR_TYPE") or ""):
        return "not set (normal before tpu7x)"
    return "not set (normal on a single host)" if num_hosts == 1 else "not set"
