"""The Python and the packages that a runtime would get, found without importing any of them."""

import ast
import re
import subprocess
from collections.abc import Mapping
from importlib.metadata import Distribution

from tpu_ray.core.redaction import redact
from tpu_ray.diagnosis.facts import PACKAGES, Package, PythonFacts

PYTHON_TIMEOUT_S = 10.0
_MARK = "tpu_ray:"
_OTHER_NAMES = {"libtpu": ("libtpu_nightly",)}
# The other Python may be of any version. It only says where it looks; we read the packages' metadata ourselves.
_QUESTION = f"""
import sys
sys.path[:] = [folder for folder in sys.path if folder]
from importlib.util import find_spec
found = [name for name in {PACKAGES!r} if find_spec(name)]
print("\\n{_MARK}" + ascii(["%d.%d.%d" % sys.version_info[:3], [str(folder) for folder in sys.path], found]))
"""


def inspect_python(executable: str, env: Mapping[str, str], timeout_s: float = PYTHON_TIMEOUT_S) -> PythonFacts:
    try:
        answer = subprocess.run(
            [executable, "-c", _QUESTION],
            env=env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=timeout_s,
        )
    except subprocess.TimeoutExpired:
        return PythonFacts(executable, error=f"no answer in {timeout_s:g} s", timed_out=True)
    except (OSError, ValueError) as error:
        return PythonFacts(executable, error=str(error))
    line = re.search(rf"^{_MARK}(\[.*\])$", answer.stdout, re.MULTILINE)
    if answer.returncode or not line:
        complaint = redact(answer.stderr).strip()[-300:] or "it did not answer as Python does"
        return PythonFacts(executable, error=f"exit status {answer.returncode}: {complaint}")
    version, path, importable = ast.literal_eval(line[1])
    packages = {name: package for name in PACKAGES if (package := _find(name, path))}
    return PythonFacts(executable, version, packages, frozenset(importable))


def _find(name: str, path: list[str]) -> Package | None:
    for spelling in (name, *_OTHER_NAMES.get(name, ())):
        for distribution in Distribution.discover(name=spelling, path=path):
            try:
                metadata = distribution.metadata
            except (OSError, ValueError, TypeError):
                continue  # What an interrupted install left behind.
            if metadata and (versions := metadata.get_all("Version")):
                pins = [pin for pin in metadata.get_all("Requires-Dist") or () if _project(pin) in PACKAGES]
                return Package(str(versions[0]), tuple(pins))
    return None


def _project(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement, maxsplit=1)[0].lower().replace("-", "_")
