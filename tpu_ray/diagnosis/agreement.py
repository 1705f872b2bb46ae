"""Whether the hosts are one machine: the same devices, the same program, the same data, the same model."""

import difflib
import math
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from itertools import islice

from tpu_ray.core.errors import Cause, Diagnosis, Severity
from tpu_ray.core.messages import Devices, Progress
from tpu_ray.core.text import name_hosts

_MAX_LINES = 8
_MAX_LINE = 200
_SAME_PROGRAM_FIX = (
    "Give every host the same code, settings and batch shapes. "
    "Look for a value that depends on the rank, the clock, a variable or the order of a set."
)
_SAME_MODEL_FIX = (
    "Derive all state from the seed, and compute on the global batch, not on a host's own rows "
    "(in shard_map, average with jax.lax.pmean)."
)


def odd_ones_out(values: Sequence[Hashable]) -> list[int]:
    """The ranks that differ from the majority; all of them if they differ and there is no majority."""
    usual, count = Counter(values).most_common(1)[0]
    return [rank for rank, value in enumerate(values) if value != usual or count * 2 <= len(values)]


def diagnose_devices(
    seen: list[Devices], platform: str, devices_per_host: int, *, isolated: bool = False
) -> Diagnosis | None:
    hosts = 1 if isolated else len(seen)
    total = hosts * devices_per_host

    def finding(cause: Cause, ranks: list[int], summary: str, fix: str) -> Diagnosis:
        return Diagnosis(cause, summary, fix, ranks, "\n".join(f"host {r}: {seen[r]}" for r in ranks))

    if ranks := [rank for rank, host in enumerate(seen) if host.platform != platform]:
        fix = 'Run `pip install ".[tpu-jax]"` (or tpu-torch) on every host, and unset JAX_PLATFORMS and PJRT_DEVICE.'
        return finding(Cause.CPU_FALLBACK, ranks, f"the platform is {seen[ranks[0]].platform}, not {platform}", fix)
    fix = "Run `tpu-ray doctor`, and unset variables that narrow a host's view, such as TPU_VISIBLE_CHIPS."
    if ranks := [rank for rank, host in enumerate(seen) if host.local_count != devices_per_host]:
        summary = f"{seen[ranks[0]].local_count} local devices came up, not {devices_per_host}"
        return finding(Cause.TOPOLOGY_UNAVAILABLE, ranks, summary, fix)
    if ranks := [rank for rank, host in enumerate(seen) if (host.process_count, host.global_count) != (hosts, total)]:
        odd = seen[ranks[0]]
        summary = f"{odd.global_count} devices on {odd.process_count} host(s) came up, not {total} on {hosts}"
        if isolated:
            fix = "Look for code that sets TPU_* or MEGASCALE_* variables before the framework starts."
        alone = odd.process_count == 1 < hosts
        return finding(Cause.HOSTS_INDEPENDENT if alone else Cause.TOPOLOGY_UNAVAILABLE, ranks, summary, fix)
    return None


def diagnose_programs(odd: list[int], texts: Mapping[int, str]) -> Diagnosis:
    """`texts` has the programs of two hosts that differ."""
    (first, one), (second, other) = texts.items()
    # Lines that are equal in place are dropped first: difflib is quadratic, and programs are long.
    ours, theirs = one.splitlines(), other.splitlines()
    start = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), 0)
    window = slice(start, start + 50 * _MAX_LINES)
    difference = difflib.unified_diff(ours[window], theirs[window], f"host {first}", f"host {second}", lineterm="", n=0)
    lines = (line[:_MAX_LINE] for line in difference if not line.startswith("@@"))
    summary = "the hosts are about to run different programs"
    evidence = "\n".join(islice(lines, 2 * _MAX_LINES))
    return Diagnosis(Cause.PROGRAM_MISMATCH, summary, _SAME_PROGRAM_FIX, odd, evidence, check="program")


def diagnose_new_inputs(progress: Sequence[Progress]) -> Diagnosis | None:
    """Some hosts hold a step back for its new shapes, while others have run it with the old ones."""
    holding = {rank: host.new_inputs for rank, host in enumerate(progress) if host.new_inputs}
    if not holding:
        return None
    first = min(holding.values(), key=lambda inputs: inputs.step)
    if all((host.dispatched or 0) < first.step for host in progress):
        return None
    ranks = [rank for rank, inputs in holding.items() if inputs.step == first.step]
    summary = f"the batch of step {first.step} has other shapes on {name_hosts(ranks)} than on the rest"
    evidence = f"{name_hosts(ranks)}: {first.now}\nthe rest: {first.before}"
    return Diagnosis(Cause.PROGRAM_MISMATCH, summary, _SAME_PROGRAM_FIX, ranks, evidence)


def diagnose_shared_rows(step: int, rows: Sequence[str], digests: Sequence[int]) -> Diagnosis | None:
    """Hosts along a tensor axis work on the same rows, and nothing else would notice if theirs differed."""
    sharing = defaultdict(list)
    for rank, own in enumerate(rows):
        sharing[own].append(rank)
    for own, ranks in sharing.items():
        if odd := [ranks[at] for at in odd_ones_out([digests[rank] for rank in ranks])]:
            summary = (
                f"{name_hosts(ranks)} share the rows {own} of step {step}, but have loaded different data for them"
            )
            fix = "Choose data by rows.indices or rows.shard_index, not by the rank, and seed it from `rows`."
            return Diagnosis(Cause.DATA_MISMATCH, summary, fix, odd, check="data")
    return None


def diagnose_repeated_batch(
    step: int, before: Sequence[int | None], now: Sequence[int | None], iterates: bool
) -> Diagnosis | None:
    """From each host's digests of a step's batch. Only a warning, since a loader may be random on purpose."""
    pairs = enumerate(zip(before, now, strict=True))
    if not (hosts := [rank for rank, digests in pairs if None not in digests and len(set(digests)) > 1]):
        return None
    summary = f"step {step} has got another batch than the first time, so data may be repeated or skipped from here on"
    fix = (
        "Have the iterator's get_state() cover all that decides its next batch, its random numbers too."
        if iterates
        else "Make `batch` depend on `rows` alone. For a loader that keeps a position, use `batch_iterator`."
    )
    return Diagnosis(Cause.DATA_MISMATCH, summary, fix, hosts, severity=Severity.WARNING, check="data")


def diagnose_losses(step: int, losses: list[float]) -> Diagnosis | None:
    if all(math.isclose(loss, losses[0], rel_tol=1e-6) or repr(loss) == repr(losses[0]) for loss in losses):
        return None
    odd = odd_ones_out([repr(loss) for loss in losses])
    shown = sorted({0, len(losses) - 1, *odd})
    evidence = "\n".join(f"host {rank}: loss {losses[rank]!r}" for rank in shown)
    summary = f"the hosts disagree on the global loss of step {step}, so they are not training one model"
    return Diagnosis(Cause.HOSTS_INDEPENDENT, summary, _SAME_MODEL_FIX, odd, evidence, check="state")


def diagnose_state(step: int, checksums: list[dict[str, int]]) -> Diagnosis | None:
    differing = [name for name, value in checksums[0].items() if any(host.get(name) != value for host in checksums)]
    if not differing:
        return None
    odd = odd_ones_out([tuple(host.items()) for host in checksums])
    summary = f"after step {step}, the hosts' copies of {len(differing)} replicated array(s) differ"
    evidence = "\n".join(differing[:_MAX_LINES])
    return Diagnosis(
        Cause.HOSTS_INDEPENDENT, summary, _SAME_MODEL_FIX, odd, evidence, [Cause.HARDWARE_FAULT], check="state"
    )
