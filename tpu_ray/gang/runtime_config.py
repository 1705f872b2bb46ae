"""What each host is told when its runtime starts."""

from collections.abc import Mapping

from tpu_ray.core.errors import InputError
from tpu_ray.core.settings import spellings
from tpu_ray.frameworks.protocol import RuntimeConfig
from tpu_ray.gang.actors import ActorGroup, probe
from tpu_ray.gang.spec import GangSpec
from tpu_ray.host.probes.network import free_port
from tpu_ray.slices.identity import parse_port
from tpu_ray.slices.wiring import isolating_variables, multislice_variables

# The port that firewall rules for TPU pods usually leave open.
_COORDINATOR_PORT = 8482


def _process_id(rank: int, hosts: ActorGroup) -> int:
    """A real slice numbers its processes as it likes, so the emulator must not let them equal the ranks."""
    return (rank + 1) % len(hosts.nodes) if hosts.slices[0].emulated else rank


def choose_coordinator(hosts: ActorGroup, spec: GangSpec) -> tuple[int, int]:
    """Its rank and port. The port is 0 where the runtimes don't meet."""
    rank = next(rank for rank in range(len(hosts.nodes)) if _process_id(rank, hosts) == 0)
    if spec.isolated or spec.framework is None:
        return rank, 0
    if given := spec.env.get("JAX_COORDINATOR_PORT"):
        if not (port := parse_port(given)):
            raise InputError(f"JAX_COORDINATOR_PORT must be a port number, not {given!r}.")
        return rank, port
    # Emulated gangs share one address, and two of them would race for the usual port.
    preferred = None if hosts.slices[0].emulated else _COORDINATOR_PORT
    address = hosts.nodes[rank].address
    return rank, hosts.ask_one(rank, lambda _, actor: probe(actor, free_port, address, preferred))


def runtime_configs(
    hosts: ActorGroup, spec: GangSpec, found: list[Mapping[str, str]], in_multislice: bool
) -> list[RuntimeConfig]:
    """`found` has each host's own variables. `in_multislice` says that metadata joins their slices to others."""
    live = hosts.slices[0]
    coordinator_rank, port = choose_coordinator(hosts, spec)

    def fresh_variables(rank: int) -> dict[str, str]:
        # What is left unset is read from metadata, so there even a slice on its own has to be told that it is.
        if spec.isolated:
            alone = multislice_variables(live.shape, 1, 0, hosts.nodes[rank].address, [found[rank]])
            return isolating_variables(live.shape, found[rank]) | (alone if in_multislice else {})
        if spec.num_slices > 1 or in_multislice:
            return multislice_variables(live.shape, spec.num_slices, rank, hosts.nodes[0].address, found)
        return {}

    return [
        RuntimeConfig(
            rank=rank,
            num_hosts=len(hosts.nodes),
            shape=live.shape,
            framework=spec.framework,
            emulated=live.emulated,
            address=node.address,
            process_id=0 if spec.isolated else _process_id(rank, hosts),
            coordinator=(hosts.nodes[coordinator_rank].address, port),
            user_variables=frozenset(spec.env),
            fresh_variables=fresh_variables(rank),
            preload=spec.preload,
            for_script=spec.for_script,
            check_devices="devices" not in spec.skip_checks,
            check_storage="storage" not in spec.skip_checks,
            isolated=spec.isolated,
            spellings=spellings(),
        )
        for rank, node in enumerate(hosts.nodes)
    ]
