"""Why a cluster has no slice to give."""

from collections import Counter, defaultdict

from tpu_ray.core.errors import Cause, Diagnosis
from tpu_ray.core.settings import setting
from tpu_ray.core.text import SCREEN_ROWS, columns, fitted, height, ranges
from tpu_ray.slices.inventory import LiveSlice
from tpu_ray.slices.shape import SliceShape

_MAX_HOLDERS = 2


def describe(live: LiveSlice) -> str:
    """What follows a slice's state in a report."""
    if live.state != "incomplete":
        others = len(live.holders[_MAX_HOLDERS:])
        listed = "; ".join(live.holders[:_MAX_HOLDERS]) + (f"; and {others} more" if others else "")
        return f"held by {listed}" if listed else ""
    problems = []
    if live.missing:
        problems.append(f"worker {ranges(live.missing)} missing")
    if live.doubled:
        problems.append(f"worker {ranges(live.doubled)} doubled")
    return ", ".join(problems) or f"{len(live.members)} nodes for {live.shape.hosts} hosts"


def slices_table(slices: list[LiveSlice]) -> str:
    """A row for each. If that is more than a screen, a row for all of one type and state."""
    groups: dict[tuple[str, str], list[LiveSlice]] = defaultdict(list)
    for live in slices:
        groups[_type(live), live.state].append(live)
    if height(table := _table([[live] for live in slices])) <= SCREEN_ROWS:
        return table
    table = fitted(_table(list(groups.values())), SCREEN_ROWS - 1, "[{} more rows]")
    return f"{table}\n--json has each of the {len(slices)} slices."


def _type(live: LiveSlice) -> str:
    return live.shape.name + " (emulated)" * live.emulated


def _table(groups: list[list[LiveSlice]]) -> str:
    rows = [["slice", "type", "hosts", "state", ""]]
    for group in groups:
        first, others = group[0], len(group) - 1
        hosts = f"{sum(len(live.members) for live in group)}/{sum(live.shape.hosts for live in group)}"
        name = f"{first.name} and {others} more" if others else first.name
        rows.append([name, _type(first), hosts, first.state, "" if others else describe(first)])
    return columns(rows)


def diagnose_slice(live: LiveSlice) -> Diagnosis | None:
    summary = f"{live.name} ({live.shape.name}) is {live.state}: {describe(live)}"
    if live.state == "free":
        return None
    if live.state == "busy":
        return Diagnosis(
            Cause.SLICE_BUSY,
            summary,
            "Wait for that job or end it; `tpu-ray status` shows who has each slice. "
            "To queue for longer, raise the timeout slice_busy_s.",
            hosts=[node.worker_id or 0 for node in live.nodes if node.held_by],
        )
    doubled = set(live.doubled)
    suspects = [node for node in live.nodes if node.leaving or node.worker_id in doubled] or live.nodes
    evidence = "\n".join(
        f"worker {node.worker_id}: {node.address}, node {node.node_id[:8]}{' (leaving)' if node.leaving else ''}"
        for node in suspects
    )
    if live.doubled or not live.missing:
        fix = (
            "Each host needs one Ray node and a TPU_WORKER_ID of its own. "
            "Correct the variable, or end the extra node, and restart Ray on that host."
        )
        return Diagnosis(Cause.BAD_ENVIRONMENT, summary, fix, live.doubled, evidence)
    fix = (
        "Bring back each missing host's VM or pod. On VMs, then run `tpu-ray up` again, or `ray start --address=...` "
        "there if you started Ray yourself. "
        "`tpu-ray status` shows when the slice is whole."
    )
    return Diagnosis(Cause.HOST_MISSING, summary, fix, live.missing, evidence)


def why_unavailable(slices: list[LiveSlice], shape: SliceShape, wanted: int) -> list[Diagnosis]:
    """Busy slices come first, since waiting may be all that they need."""
    matching = [live for live in slices if live.shape.name == shape.name]
    findings = [finding for live in matching if (finding := diagnose_slice(live))]
    findings.sort(key=lambda finding: finding.cause is not Cause.SLICE_BUSY)
    if len(matching) < wanted:
        present = ", ".join(f"{count} x {name}" for name, count in Counter(s.shape.name for s in slices).items())
        absent = Diagnosis(
            Cause.HOST_MISSING,
            f"the cluster has no {shape.name}"
            if not matching
            else f"the cluster has {len(matching)} of the {wanted} slices",
            "Ask for a slice that `tpu-ray status` lists, or set one up with `tpu-ray up` or `tpu-ray manifest`. "
            f"To work without a TPU, use `{setting('tpu_ray.emulate()')}`.",
            evidence=f"Slices in the cluster: {present or 'none'}",
        )
        findings.insert(0, absent)
    return findings
