"""The one file that goes to the hosts: a zip that their own Python can run."""

import hashlib
import json
import platform
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from tpu_ray.core.errors import InputError
from tpu_ray.deploy.requirements import Requirements
from tpu_ray.deploy.wheel import files_below, own_wheel, zipped

_EXTRAS = {"jax": "[tpu-jax,gcs,serve]", "torch_xla": "[tpu-torch,gcs,serve]"}


def _versions_here() -> dict[str, str]:
    versions: dict[str, str] = {}
    for installed in distributions():
        try:
            # '2.9.0+cpu' is a build that the hosts' index may lack.
            versions.setdefault(canonicalize_name(installed.name), Version(installed.version).public)
        except (InvalidVersion, KeyError, TypeError, AttributeError):
            continue  # What an interrupted install left behind.
    return versions


class Payload:
    """Collects the code, wheels and request that the hosts get."""

    def __init__(self) -> None:
        self._files = files_below(Path(__file__).with_name("remote"), "remote")
        self._files["__main__.py"] = b"from remote.steps import main\nmain()\n"

    def add(self, name: str, content: dict[str, Any]) -> None:
        self._files[name] = json.dumps(content).encode()

    def request(self, framework: str, requirements_file: Path | None) -> None:
        """Adds what the hosts are to install."""
        if framework not in _EXTRAS:
            raise InputError(f"There is no framework called {framework!r}. They are: {', '.join(_EXTRAS)}.")
        # The doctor's fixes say `python -m pip`, and an older Ray has no tokens.
        wanted = Requirements(["pip", "ray>=2.52"])
        if requirements_file:
            wanted.read(requirements_file)
        wanted.add_wheel(*own_wheel(), _EXTRAS[framework])
        self._files |= {f"wheels/{name}": content for name, content in wanted.wheels.items()}
        request = {
            "python": platform.python_version(),
            "framework": framework,
            "versions": _versions_here(),
            "requirements": wanted.requirements,
            "constraints": wanted.constraints,
            "options": wanted.options,
            "wheels": {name: hashlib.sha256(content).hexdigest() for name, content in wanted.wheels.items()},
        }
        self.add("request.json", request)

    def __bytes__(self) -> bytes:
        return zipped(self._files)
