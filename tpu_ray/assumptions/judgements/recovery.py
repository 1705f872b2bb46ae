"""What recovery in place rests on."""

from tpu_ray.assumptions.judgements.runtimes import sum_is_right
from tpu_ray.assumptions.seen import Release, Seen, Trained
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
    if seen.framework == "torch_xla":
        return on_every_host(
            result_of(seen.summed_apart),
            lambda _, types: not types,
            lambda types: f"devices and host sum {' and '.join(types)} differently" if types else "the checksums agree",
        )
    hosts = result_of(seen.trained)
    return on_every_host(hosts, lambda _, trained: trained == hosts[0], _show_trained)


def dead_peer(seen: Seen) -> str:
    death = result_of(seen.death)
    if death.diagnosis is None:
        raise DoesNotHold(f"the call returned, though host {death.victim} was killed")
    if (death.diagnosis.cause, death.diagnosis.hosts) != (Cause.HOST_CRASHED, [death.victim]):
        raise DoesNotHold(f"host {death.victim} was killed, and the diagnosis was {death.diagnosis.headline}")
    return death.diagnosis.headline


def _no_holder_is_left(release: Release, seen: Seen, otherwise: str) -> str:
    needs_libtpu(seen)
    return on_every_host(
        release.holders,
        lambda _, found: not found,
        lambda found: f"after {release.seconds:.1f} s, {found[0] if found else otherwise}",
    )


def chips_released(seen: Seen) -> str:
    return _no_holder_is_left(result_of(seen.release), seen, "they were free")


def restart(seen: Seen) -> str:
    return sum_is_right(result_of(seen.sums_after_restart), seen)


def serialized_step(seen: Seen) -> str:
    needs_jax(seen)
    again, first = result_of(seen.trained_after_restart), result_of(seen.trained, its_own=False)
    return on_every_host(again, lambda rank, trained: trained == first[rank], _show_trained)


def snapshot(seen: Seen) -> str:
    needs_jax(seen)
    again, first = result_of(seen.from_snapshot), result_of(seen.on_mesh, its_own=False)
    return on_every_host(
        again,
        lambda rank, checksums: checksums == first[rank].trained.checksums,
        lambda checksums: (
            f"checksums {', '.join(map(str, checksums.values()))}" if checksums else "it has other shards"
        ),
    )


def resizing(seen: Seen) -> str:
    not_checked_if(seen.num_slices == 1, "one slice: use num_slices=2")
    return "; ".join(f"on {len(sums)} hosts {sum_is_right(sums, seen)}" for sums in result_of(seen.resized))


def clean_exit(seen: Seen) -> str:
    not_checked_if(not seen.exit_s, "the timeout exit_s is 0")
    ended = result_of(seen.exit)
    if ended.seconds >= seen.exit_s:
        raise DoesNotHold(f"it took {ended.seconds:.0f} s")
    return _no_holder_is_left(ended, seen, "the chips were free")


def bucket(seen: Seen) -> str:
    not_checked_if(not seen.bucket, "no bucket: give a gs:// folder for checkpoints")
    needs_jax(seen)
    stored = result_of(seen.stored)
    if not stored.file_is_whole:
        raise DoesNotHold("a file that was written twice came back with another content or size")
    return on_every_host(
        [restored == saved for saved, restored in zip(stored.saved, stored.restored, strict=True)],
        lambda _, is_same: is_same,
        lambda is_same: f"a checkpoint came back {'as it was saved' if is_same else 'changed'}",
    )


def sigterm_handler(seen: Seen) -> str:
    needs_jax(seen)
    hosts = result_of(seen.handled_sigterm)
    on_every_host(hosts, lambda _, ran: ran, lambda _: "the script's handler did not run")
    needs_libtpu(seen)
    return "the script's handler ran"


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
