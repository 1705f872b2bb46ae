"""The proof that a started gang is one machine."""

from tpu_ray.diagnosis.finding import Cause, Diagnosis, GangError
from tpu_ray.gang.crew import Crew
from tpu_ray.runtime.context import sum_of_ranks


def prove_collective(crew: Crew) -> str:
    """Runs one collective over every device. Returns a line that says what was shown."""
    live, hosts = crew.slices[0], len(crew.hosts.nodes)
    expected = live.shape.devices_per_host * hosts * (hosts + 1) // 2
    sums = crew.submit(sum_of_ranks, own_deadline="init_s").result()
    if wrong := [rank for rank, found in enumerate(sums) if found != expected]:
        raise GangError(
            Diagnosis(
                Cause.HOSTS_INDEPENDENT,
                f"a sum over all devices came to {sums[wrong[0]]}, not {expected}",
                "Run `tpu-ray doctor`, and unset variables that cut a host out of its slice.",
                wrong,
                alternatives=[Cause.HARDWARE_FAULT],
            )
        )
    platform = "emulated" if live.emulated else "TPU"
    return f"{hosts} host(s) agree on {crew.spec.num_devices} {platform} devices; a sum over all of them is {expected}"
