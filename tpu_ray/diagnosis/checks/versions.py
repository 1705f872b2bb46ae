"""Every host has a usable Python and the framework, in the same versions."""

import shlex
from collections.abc import Iterator

from tpu_ray.core.errors import Cause, Diagnosis, Severity
from tpu_ray.core.settings import setting
from tpu_ray.core.text import name_hosts
from tpu_ray.diagnosis.checks.common import PodFacts, error_if, group_ranks, odd_ranks, shorten, usual_value
from tpu_ray.diagnosis.checks.pins import NEEDED_PACKAGES, broken_pins, pip_install
from tpu_ray.diagnosis.facts import PACKAGES, HostFacts
from tpu_ray.slices.identity import LIBRARY_PATHS


def check_packages(pod: PodFacts) -> Iterator[Diagnosis]:
    for host in pod.hosts:
        python = host.python
        if python.error:
            yield Diagnosis(
                Cause.BAD_ENVIRONMENT,
                "The runtime's Python was too slow to be checked."
                if python.timed_out
                else "The runtime's Python does not run.",
                f"Try `{shlex.quote(python.executable)} -V` there. To make one: {_new_environment(pod, host)}",
                hosts=[host.rank],
                evidence=f"{python.executable}: {shorten(python.error, 300)}",
                severity=error_if(not python.timed_out),
            )
        elif missing := _missing(pod, host):
            only_libtpu = missing == ["libtpu"]
            consequence = ", so the chips can't be used" if only_libtpu else ""
            yield Diagnosis(
                Cause.CPU_FALLBACK if only_libtpu else Cause.BAD_ENVIRONMENT,
                f"The runtime's Python lacks {' and '.join(missing)}{consequence}.",
                f"In tpu-ray's source folder there, run `{pip_install(python, _extra(pod))}`.",
                hosts=[host.rank],
                evidence=f"{python.executable} is Python {python.version}",
            )


def check_versions(pod: PodFacts) -> Iterator[Diagnosis]:
    hosts = [host for host in pod.hosts if not host.python.error]
    wrong_python = [host for host in hosts if _minor(host.python.version) != _minor(host.actor_python_version)]
    for host in wrong_python:
        yield Diagnosis(
            Cause.VERSION_MISMATCH,
            f"The runtime's Python is not the driver's {_minor(host.actor_python_version)}, "
            "so it can't load the functions that the driver sends.",
            f"Make an environment with the driver's version: {_new_environment(pod, host)}",
            hosts=[host.rank],
            evidence=f"{host.python.executable} is Python {host.python.version}",
        )
    groups = group_ranks({host.rank: host.python.version for host in hosts})
    if len(groups) > 1 and not wrong_python:
        yield Diagnosis(
            Cause.VERSION_MISMATCH,
            "The hosts have different patch releases of Python.",
            "Nothing needs doing, unless the hosts behave differently. Then build them all from one image.",
            hosts=odd_ranks(groups, usual_value(groups)),
            evidence=_who_has("Python", groups),
            severity=Severity.WARNING,
        )
    for name in PACKAGES:
        yield from _compare(name, hosts, pod)


def _compare(name: str, hosts: list[HostFacts], pod: PodFacts) -> Iterator[Diagnosis]:
    having = {host.rank: host for host in hosts if name in host.python.packages}
    # '2.9.0+cpu' is another build of the same release.
    groups = group_ranks({rank: host.python.packages[name].version.partition("+")[0] for rank, host in having.items()})
    if len(groups) < 2:
        return
    # In a tie, the hosts whose own packages fit each other are more likely to be as intended.
    usual = usual_value(groups) or usual_value(
        {version: ranks for version, ranks in groups.items() if not broken_pins(having[ranks[0]].python, pod)}
    )
    odd = odd_ranks(groups, usual)
    command = pip_install(having[odd[0]].python, f"{name}=={usual or next(iter(groups))}")
    yield Diagnosis(
        Cause.VERSION_MISMATCH,
        f"The hosts have different versions of {name}" + ("." if usual else ", and none is the usual one."),
        f"On {name_hosts(odd)}, run `{command}`.",
        hosts=odd,
        evidence=_who_has(name, groups),
        severity=error_if(name in NEEDED_PACKAGES.get(pod.framework, ())),
    )


def _missing(pod: PodFacts, host: HostFacts) -> list[str]:
    has_no_use_for_libtpu = pod.emulated or any(map(host.value, LIBRARY_PATHS))
    return [
        name
        for name in NEEDED_PACKAGES.get(pod.framework, ())
        if name not in host.python.importable and not (name == "libtpu" and has_no_use_for_libtpu)
    ]


def _extra(pod: PodFacts) -> str:
    if pod.framework == "torch_xla":
        return ".[torch]" if pod.emulated else ".[tpu-torch]"
    return ".[tpu-jax]" if pod.framework and not pod.emulated else "."


def _new_environment(pod: PodFacts, host: HostFacts) -> str:
    return (
        f'`python{_minor(host.actor_python_version)} -m venv ENV && ENV/bin/pip install "{_extra(pod)}"` in '
        f"tpu-ray's source folder on every host, and point `{setting('python=')}` at ENV/bin/python."
    )


def _minor(version: str) -> str:
    return ".".join(version.split(".")[:2])


def _who_has(name: str, groups: dict[str, list[int]]) -> str:
    return "\n".join([f"{name_hosts(ranks)}: {name} {shorten(version)}" for version, ranks in groups.items()])
