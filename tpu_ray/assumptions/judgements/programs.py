"""How programs are laid out, tuned and watched."""

import math

from tpu_ray.assumptions.judgements.runtimes import sum_is_right
from tpu_ray.assumptions.seen import UNKNOWN_FLAG, Seen
from tpu_ray.assumptions.verdict import DoesNotHold, needs_jax, needs_libtpu, not_checked_if, on_every_host, result_of
from tpu_ray.core.errors import Diagnosis
from tpu_ray.diagnosis.deadlock import IDLE_SHARE

# The two add up the same products in another order.
_TOLERANCE = 1e-3


def mesh(seen: Seen) -> str:
    needs_jax(seen)
    hosts, plain = result_of(seen.on_mesh), result_of(seen.trained, its_own=False)[0].loss
    rows = sorted(row for own in {host.rows for host in hosts} for row in own)
    if rows != list(range(len(rows))):
        raise DoesNotHold("some hosts share only a part of their rows")
    return on_every_host(
        [host.trained.loss for host in hosts],
        lambda _, loss: math.isclose(loss, plain, rel_tol=_TOLERANCE),
        lambda loss: f"loss {loss:.6g} with a tensor axis, and {plain:.6g} without",
    )


def kernels(seen: Seen) -> str:
    needs_jax(seen)
    hosts = result_of(seen.kernel)
    needs_libtpu(seen)
    return on_every_host(
        hosts,
        lambda _, kernel: kernel.is_right and kernel.fingerprint == hosts[0].fingerprint,
        lambda kernel: f"the result is {'right' if kernel.is_right else 'wrong'}, the program {kernel.fingerprint}",
    )


def flags(seen: Seen) -> str:
    needs_jax(seen)
    if not isinstance(refusal := seen.unknown_flag, Diagnosis):
        result_of(refusal)
        raise DoesNotHold("the devices started, though a flag that does not exist was set")
    if UNKNOWN_FLAG not in refusal.summary + refusal.evidence:
        raise DoesNotHold(f"the flag is not named in {refusal.headline}")
    needs_libtpu(seen)
    return "a flag that does not exist was refused by name"


def profiler(seen: Seen) -> str:
    needs_jax(seen)
    hosts = result_of(seen.traced)
    needs_libtpu(seen)
    return on_every_host(hosts, lambda _, has: has, lambda has: f"the trace has {'a' if has else 'no'} TPU timeline")


def waiting_host(seen: Seen) -> str:
    not_checked_if(len(seen.nodes) == 1, "there is one host")
    waiting = result_of(seen.waiting)
    sum_is_right(waiting.sums, seen)
    needs_libtpu(seen)
    return on_every_host(
        list(zip(waiting.seen_waiting, waiting.cpu_shares, strict=True)),
        lambda _, host: host[0] and host[1] <= IDLE_SHARE,
        lambda host: f"it was {'seen' if host[0] else 'not seen'} to wait, and used {host[1]:.1%} of a core",
    )
