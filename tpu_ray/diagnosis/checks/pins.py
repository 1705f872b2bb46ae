"""A host's packages fit each other. Pins are often stricter than they need be, so this only ever warns."""

import re
import shlex
from collections.abc import Iterator
from functools import lru_cache

from packaging.markers import UndefinedComparison, UndefinedEnvironmentName
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from tpu_ray.core.errors import Cause, Diagnosis, Severity
from tpu_ray.core.settings import setting
from tpu_ray.diagnosis.checks.common import PodFacts
from tpu_ray.diagnosis.facts import PACKAGES, Package, PythonFacts

NEEDED_PACKAGES: dict[str | None, tuple[str, ...]] = {
    "jax": ("jax", "jaxlib", "libtpu"),
    "torch_xla": ("torch", "torch_xla", "libtpu"),
}


def check_pins(pod: PodFacts) -> Iterator[Diagnosis]:
    for host in pod.hosts:
        packages = host.python.packages
        for owner, name, wanted in broken_pins(host.python, pod):
            fix = f"Run `{pip_install(host.python, f'{name}{wanted}')}`."
            if name == "libtpu" and {"jax", "torch_xla"} <= packages.keys():
                fix += f" jax and torch_xla pin different versions: give each its own Python (`{setting('python=')}`)."
            yield Diagnosis(
                Cause.VERSION_MISMATCH,
                f"{name} is not the version that {owner} was released with.",
                fix,
                hosts=[host.rank],
                evidence=f"{owner} {packages[owner].version} wants {name}{wanted}, and has {packages[name].version}",
                severity=Severity.WARNING,
            )


def broken_pins(python: PythonFacts, pod: PodFacts) -> list[tuple[str, str, SpecifierSet]]:
    """Who wants which package in what version, and does not have it."""
    in_use = [
        name
        for name in NEEDED_PACKAGES.get(pod.framework, PACKAGES)
        if name in python.packages and not (name == "libtpu" and pod.emulated)
    ]
    return [
        (owner, name, wanted)
        for owner in in_use
        for name, wanted in _pins(owner, python.packages[owner], python.version, on_tpu=not pod.emulated).items()
        if name in in_use and (version := _parse(python.packages[name].version))
        if not wanted.contains(version, prereleases=True)
    ]


def pip_install(python: PythonFacts, requirement: str) -> str:
    quoted = f'"{requirement}"' if re.fullmatch(r"[\w.,*=<>~\[\]-]+", requirement) else shlex.quote(requirement)
    return f"{shlex.quote(python.executable)} -m pip install {quoted}"


@lru_cache(maxsize=64)
def _pins(owner: str, package: Package, python_version: str, *, on_tpu: bool) -> dict[str, SpecifierSet]:
    setting = {
        "extra": "tpu" if on_tpu else "",
        "python_version": python_version.rpartition(".")[0],
        "python_full_version": python_version,
    }
    pins: dict[str, SpecifierSet] = {}
    for text in package.pins:
        try:
            pin = Requirement(text)
            if pin.marker is None or pin.marker.evaluate(setting):
                name = pin.name.lower().replace("-", "_")
                pins[name] = pins.get(name, SpecifierSet()) & pin.specifier
        except (InvalidRequirement, InvalidVersion, UndefinedComparison, UndefinedEnvironmentName):
            continue
    # True whatever the metadata says: torch_xla links against one release of torch, and jax refuses a newer jaxlib.
    if version := _parse(package.version):
        if owner == "torch_xla":
            pins.setdefault("torch", SpecifierSet(f"=={version.major}.{version.minor}.*"))
        if owner == "jax":
            pins.setdefault("jaxlib", SpecifierSet(f"<={version.base_version}"))
    return pins


def _parse(version: str) -> Version | None:
    try:
        return Version(version)
    except InvalidVersion:
        return None
