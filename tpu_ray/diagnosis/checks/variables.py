"""The hosts' variables are well formed, fit the slice and agree with each other."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import zip_longest

from tpu_ray.core.errors import Cause, Diagnosis, Severity
from tpu_ray.core.text import name_hosts
from tpu_ray.diagnosis.checks.common import PodFacts, error_if, group_ranks, odd_ranks, shorten, usual_value
from tpu_ray.diagnosis.checks.formats import Misfit, misfits
from tpu_ray.diagnosis.checks.stale import live_variables, stale_variables
from tpu_ray.diagnosis.facts import HostFacts, Source, Variable
from tpu_ray.slices.identity import COMPILER_FLAGS, HOST_BOUNDS

_ADDRESSES, _PORT = "TPU_PROCESS_ADDRESSES", "TPU_PROCESS_PORT"
_PEER_LISTS = ("TPU_WORKER_HOSTNAMES", _ADDRESSES)
_SAME_WITHIN_A_SLICE = (*_PEER_LISTS, "TPU_TOPOLOGY", "TPU_HOST_BOUNDS", "TPU_CHIPS_PER_HOST_BOUNDS")
_PLATFORMS: dict[str | None, tuple[str, str]] = {"jax": ("JAX_PLATFORMS", "tpu"), "torch_xla": ("PJRT_DEVICE", "TPU")}
_WHERE_RAY_STARTS = "where Ray is started (the shell, or the pod's spec), and restart Ray there"
_NOT_SET = ""

Models = Mapping[str, tuple[int, Variable | None]]
"""By variable: a host that has what most of its slice have, and what that is."""


def check_variables(pod: PodFacts) -> Iterator[Diagnosis]:
    # For each variable and slice, what the hosts have that were not already faulted for it.
    sound: dict[tuple[str, int], dict[int, Variable | None]] = defaultdict(dict)
    judged = []
    for host in pod.hosts:
        live = live_variables(host, pod.shape, pod.num_slices)
        wrong = list(misfits({name: variable.value for name, variable in live.items()}, host.rank, pod))
        stale = stale_variables(host, pod.shape, pod.num_slices)
        judged.append((host, live, wrong, stale))
        reported = {*stale, *(misfit.name for misfit in wrong)}
        for name in (*_SAME_WITHIN_A_SLICE, *COMPILER_FLAGS):
            if name not in reported and not (host.metadata_error and name not in live):
                sound[name, 0 if name in COMPILER_FLAGS else host.rank // pod.shape.hosts][host.rank] = live.get(name)
    models_by_slice = _models(sound)
    for host, live, wrong, stale in judged:
        models = models_by_slice[host.rank // pod.shape.hosts]
        # A port is judged by the host's list, so it can't be until that list is the slice's.
        _, usual = models.get(_ADDRESSES, (0, None))
        if usual and _ADDRESSES in live and live[_ADDRESSES].value != usual.value:
            wrong = [misfit for misfit in wrong if misfit.name != _PORT]
        yield from (_misfit(misfit, host, pod, models) for misfit in wrong)
        yield from _platform(live, host, pod)
        yield from _identity(live, host, pod)
        if stale:
            yield _leftovers(stale, host, models)
    for (name, _), variables in sound.items():
        yield from _disagreement(name, variables)


def _groups(variables: Mapping[int, Variable | None]) -> dict[str, list[int]]:
    return group_ranks({rank: variable.value if variable else _NOT_SET for rank, variable in variables.items()})


def _models(sound: Mapping[tuple[str, int], Mapping[int, Variable | None]]) -> Mapping[int, Models]:
    """By slice."""
    models: dict[int, dict[str, tuple[int, Variable | None]]] = defaultdict(dict)
    for (name, index), variables in sound.items():
        rank = next(iter(_groups(variables).values()))[0]
        models[index][name] = rank, variables[rank]
    return models


def _as_on_others(name: str, models: Models) -> str | None:
    """The command, if the rest of the slice have the variable in their environment."""
    rank, usual = models.get(name, (0, None))
    if usual is None or usual.source is not Source.ENVIRONMENT:
        return None
    if name in _PEER_LISTS:
        return f"`export {name}=...`, with the value on host {rank},"
    return f"`export {name}={shorten(usual.value)}`"


def _command(misfit: Misfit, host: HostFacts, models: Models) -> str:
    """One after which the host agrees with the rest of its slice, and has nothing that counts as a leftover."""
    name = misfit.name
    if as_on_others := _as_on_others(name, models):
        return as_on_others
    is_needless = name in models or name in host.hidden_metadata or name.startswith("MEGASCALE_")
    if not misfit.right_value or (is_needless and host.variables[name].source is Source.ENVIRONMENT):
        return f"`unset {name}`"
    return f"`export {name}={misfit.right_value}`"


def _misfit(misfit: Misfit, host: HostFacts, pod: PodFacts, models: Models) -> Diagnosis:
    name, variable = misfit.name, host.variables[misfit.name]
    if variable.source is Source.USER:
        port = host.variables.get(_PORT)
        with_port = name == _ADDRESSES and port is not None and port.source is Source.USER
        fix = f"Take {name}{f' and {_PORT}' * with_port} out of `{Source.USER}`. Each host knows its own."
    else:
        fix = f"On host {host.rank}, run {_command(misfit, host, models)} {_WHERE_RAY_STARTS}."
    cut_off = name in HOST_BOUNDS and variable.value == "1,1,1" and pod.shape.hosts > 1
    return Diagnosis(
        Cause.BAD_ENVIRONMENT,
        f"{name} {misfit.complaint}.",
        fix,
        hosts=[host.rank],
        evidence=f"{name}={shorten(variable.value)} (from {variable.source})",
        alternatives=[Cause.HOSTS_INDEPENDENT] if cut_off else [],
        # Metadata is the platform's own word. If it looks wrong, our idea of it may be.
        severity=error_if(misfit.certain and variable.source is not Source.METADATA),
    )


def _platform(live: Mapping[str, Variable], host: HostFacts, pod: PodFacts) -> Iterator[Diagnosis]:
    if pod.emulated or pod.framework not in _PLATFORMS:
        return
    name, tpu = _PLATFORMS[pod.framework]
    chosen = live.get(name)
    if chosen and chosen.source is Source.USER and chosen.value.split(",")[0].strip().lower() != tpu.lower():
        yield Diagnosis(
            Cause.CPU_FALLBACK,
            f"{name} keeps {pod.framework} off the chips.",
            f"Take {name} out of `{Source.USER}`, or set `{name}={tpu}`.",
            hosts=[host.rank],
            evidence=f"{name}={shorten(chosen.value)} (from {chosen.source})",
        )


def _identity(live: Mapping[str, Variable], host: HostFacts, pod: PodFacts) -> Iterator[Diagnosis]:
    """Warnings only: the least that libtpu needs is not documented, and it retries metadata for longer than we do."""
    has_peers = pod.shape.hosts > 1 and not pod.isolated
    if host.metadata_error:
        yield Diagnosis(
            Cause.BAD_ENVIRONMENT,
            "The metadata server did not answer. libtpu asks it too, and seems to hang without it.",
            "Try `curl -H Metadata-Flavor:Google "
            "http://metadata.google.internal/computeMetadata/v1/instance/attributes/tpu-env` there. "
            "Run Docker with `--network=host`.",
            hosts=[host.rank],
            evidence=shorten(host.metadata_error, 200),
            alternatives=[Cause.NETWORK_BLOCKED],
            severity=Severity.WARNING,
        )
    elif has_peers and not ("TPU_WORKER_ID" in live and any(name in live for name in _PEER_LISTS)):
        skip = host.variables.get("TPU_SKIP_MDS_QUERY")
        yield Diagnosis(
            Cause.BAD_ENVIRONMENT,
            "Neither variables nor metadata tell the host its place in the slice and its peers.",
            f"On a GCE VM, keep TPU_SKIP_MDS_QUERY out of `{Source.USER}`, run `unset TPU_SKIP_MDS_QUERY` "
            f"{_WHERE_RAY_STARTS}. On GKE, install the KubeRay TPU webhook and recreate the pods.",
            hosts=[host.rank],
            evidence="not set: "
            + ", ".join(name for name in ("TPU_WORKER_ID", "TPU_WORKER_HOSTNAMES") if name not in live)
            + (f"; TPU_SKIP_MDS_QUERY (from {skip.source}) turns metadata off" if skip else ""),
            severity=Severity.WARNING,
        )


def _leftovers(stale: list[str], host: HostFacts, models: Models) -> Diagnosis:
    exports = {name: command for name in stale if (command := _as_on_others(name, models))}
    unset = " ".join(name for name in stale if name not in exports)
    commands = " and ".join([f"`unset {unset}`"] * bool(unset) + list(exports.values()))
    return Diagnosis(
        Cause.BAD_ENVIRONMENT,
        "Variables left over from another job are cleared for the runtime.",
        f"To be rid of this warning, run {commands} {_WHERE_RAY_STARTS}.",
        hosts=[host.rank],
        evidence=shorten(" ".join(f"{name}={shorten(host.variables[name].value, 40)}" for name in stale), 300),
        severity=Severity.WARNING,
    )


def _disagreement(name: str, variables: Mapping[int, Variable | None]) -> Iterator[Diagnosis]:
    groups = _groups(variables)
    if len(groups) < 2:
        return
    usual = usual_value(groups)
    odd = odd_ranks(groups, usual)
    # Metadata may list by address the hosts that a variable lists by name.
    comparable = all(variable.source is not Source.METADATA for variable in variables.values() if variable)
    conflicting = len(groups.keys() - {_NOT_SET}) > 1
    lacks_peers = name == "TPU_WORKER_HOSTNAMES" and bool(usual)
    # Where the others go by metadata, so can these.
    goes_by_metadata = usual and all(
        variable is not None and variable.source is (Source.METADATA if variable.value == usual else Source.ENVIRONMENT)
        for variable in variables.values()
    )
    command = f"unset {name}" if usual == _NOT_SET or goes_by_metadata else f"export {name}=..."
    first, second = list(groups)[:2]
    start = _first_difference(first, second)
    yield Diagnosis(
        Cause.BAD_ENVIRONMENT,
        f"{name} differs between hosts.",
        f"Give {name} the same value on all: `{command}` on {name_hosts(odd)} {_WHERE_RAY_STARTS}.",
        hosts=odd,
        evidence="\n".join([f"{name_hosts(ranks)}: {_excerpt(value, start)}" for value, ranks in groups.items()]),
        severity=error_if(comparable and name not in COMPILER_FLAGS and (conflicting or lacks_peers)),
    )


def _first_difference(one: str, other: str) -> int:
    """Where to start quoting two long values, so that what differs is in view."""
    index = next(index for index, (a, b) in enumerate(zip_longest(one, other)) if a != b)
    return max(one.rfind(separator, 0, index) for separator in ", ") + 1 if index > 60 else 0


def _excerpt(value: str, start: int) -> str:
    if value == _NOT_SET:
        return "not set"
    return f"...{shorten(value[start:])}" if 0 < start < len(value) else shorten(value)
