"""What recovery in place rests on."""

from tpu_ray.assumptions.judgements.runtimes import sum_is_right
from tpu_ray.assumptions.seen import Seen, Trained
from tpu_ray.assumptions.verdict import (
    DoesNotHold,
    NotChecked,
    needs_jax,
    needs_libtpu,
    not_checked_if,
    on_every_host,
    result_of,
)
from tpu_ray.core.errors import Cause


def _show_trained(trained: Trained) -> str:
    return f"loss {trained.loss!r}, checksum {', '.join(map(str, trained.checksums.values()))}"


def same_bits(seen: Seen) -> str:
    needs_jax(seen)
    hosts = result_of(seen.trained)
    return on_every_host(hosts, lambda _, trained: trained == hosts[0], _show_trained)


def dead_peer(seen: Seen) -> str:
    death = result_of(seen.death)
    if death.diagnosis is None:
        raise DoesNotHold(f"the call returned, though host {death.victim} was killed")
    if (death.diagnosis.cause, death.diagnosis.hosts) != (Cause.HOST_CRASHED, [death.victim]):
        raise DoesNotHold(f"host {death.victim} was killed, and the diagnosis was {death.diagnosis.headline}")
    return death.diagnosis.headline


def chips_released(seen: Seen) -> str:
    release = result_of(seen.release)
    needs_libtpu(seen)
    return on_every_host(
        release.holders,
        lambda _, found: not found,
        lambda found: f"after {release.seconds:.1f} s, {found[0] if found else 'they were free'}",
    )


def restart(seen: Seen) -> str:
    return sum_is_right(result_of(seen.sums_after_restart), seen)


def serialized_step(seen: Seen) -> str:
    needs_jax(seen)
    again, first = result_of(seen.trained_after_restart), result_of(seen.trained, its_own=False)
    return on_every_host(again, lambda rank, trained: trained == first[rank], _show_trained)


def notice_keys(seen: Seen) -> str:
    not_checked_if(
        all(values is None for values in seen.notices), "no metadata server is asked, as on GKE and the emulator"
    )
    return on_every_host(
        [values or {} for values in seen.notices],
        lambda _, values: values == {"instance/preempted": "FALSE", "instance/maintenance-event": "NONE"},
        lambda values: ", ".join(f"{key} is {value}" for key, value in values.items()) or "neither key is there",
    )


def preemption(seen: Seen) -> str:
    raise NotChecked("a preemption can't be provoked from a host")
