"""One exact Python, and the same packages, through uv."""

from __future__ import annotations

import os
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from .home import ROOT, StepError, run

_OWN_UV = ROOT / "uv" / "bin" / "uv"
_SCRATCH = ROOT / "scratch"
_MIRRORS = "Hosts that can't reach the internet need a mirror: see docs/clusters.md."


def folder_of(plan: dict[str, Any]) -> Path:
    """One for each framework, since they pin different versions of libtpu."""
    return ROOT.joinpath("envs", plan["framework"])


def find_uv() -> str:
    if not _OWN_UV.exists():
        if found := shutil.which("uv"):
            return found
        pip = [sys.executable, "-m", "pip", "install", "--no-cache-dir", "--upgrade", "--target", ROOT / "uv", "uv"]
        run(pip, "pip could not install uv", f"Give the host pip, or put uv on its PATH. {_MIRRORS}")
    return str(_OWN_UV)


def _uv(arguments: list[Any], summary: str, fix: str) -> None:
    # Below ROOT, so that `down` leaves nothing.
    folders = {"UV_CACHE_DIR": str(ROOT / "cache"), "UV_PYTHON_INSTALL_DIR": str(ROOT / "python")}
    run([find_uv(), "--quiet", *arguments], summary, fix, {**folders, **os.environ, "NO_COLOR": "1"})


def _make_venv(folder: Path, version: str) -> str:
    """Gives the exact version. uv downloads a Python only if the host has none that fits."""
    shutil.rmtree(folder, ignore_errors=True)
    summary, fix = f"could not get Python {version}", f"Put that Python on the host's PATH. {_MIRRORS}"
    _uv(["venv", "--no-project", "--python", version, folder], summary, fix)
    return _version_in(folder)


def _version_in(folder: Path) -> str:
    question = [folder / "bin" / "python", "-I", "-c", "import platform; print(platform.python_version())"]
    return run(question, "the new Python does not run", "Look at its message.").strip()


def choose_python(wanted: str, present: str) -> str:
    """The patch release is not worth a restart, and not every one can be downloaded."""
    minor = wanted.rpartition(".")[0]
    with suppress(StepError):
        return _make_venv(_SCRATCH, present if present.startswith(f"{minor}.") else wanted)
    return _make_venv(_SCRATCH, minor)


def versions_in(lock: str) -> dict[str, str]:
    return dict(re.findall(r"^([\w.-]+)==(\S+)", lock, re.MULTILINE))


def _trusted_hosts(text: str) -> list[str]:
    return [f"--allow-insecure-host={host}" for host in re.findall(r"^--trusted-host[ \t=]+(\S+)", text, re.MULTILINE)]


def _for_uv(text: str) -> str:
    """uv takes these two options only on its command line."""
    return re.sub(r"^(--pre|--trusted-host.*)$", "", text, flags=re.MULTILINE)


def resolve(request: dict[str, Any], earlier_lock: str) -> str:
    """Call `choose_python` first. uv keeps the versions that it finds in its output file wherever they fit."""
    preferred = {**versions_in(earlier_lock), **request["versions"]}
    wanted, lock = _SCRATCH / "requirements.in", _SCRATCH / "lock.txt"
    text = "\n".join([*request["options"], *request["requirements"]])
    wanted.write_text(_for_uv(text), "utf-8")
    flags = _trusted_hosts(text) + ["--prerelease=allow"] * ("--pre" in request["options"])
    lock.write_text("".join(f"{name}=={version}\n" for name, version in preferred.items()))
    (_SCRATCH / "constraints.txt").write_text("\n".join(request["constraints"]), "utf-8")
    files = [wanted, "--constraint", _SCRATCH / "constraints.txt", "--output-file", lock, *flags]
    _uv(
        ["pip", "compile", "--python", _SCRATCH / "bin" / "python", "--no-header", "--no-annotate", *files],
        "could not resolve the requirements",
        f"Correct the file given to --requirements. {_MIRRORS}",
    )
    return "\n".join([*request["options"], lock.read_text("utf-8")])


def is_installed(plan: dict[str, Any]) -> bool:
    stamp = folder_of(plan) / "fingerprint"
    return (folder_of(plan) / "bin" / "python").exists() and stamp.exists() and stamp.read_text() == plan["fingerprint"]


def install(plan: dict[str, Any]) -> None:
    folder = folder_of(plan)
    (folder / "fingerprint").unlink(missing_ok=True)
    if not (folder / "bin" / "python").exists() or _version_in(folder) != plan["python"]:
        _make_venv(folder, plan["python"])
    (folder / "lock.txt").write_text(_for_uv(plan["lock"]), "utf-8")
    # A wheel's content may change while its version stays.
    renewed = [f"--reinstall-package={wheel.name.partition('-')[0]}" for wheel in (ROOT / "wheels").iterdir()]
    _uv(
        [
            "pip",
            "sync",
            "--python",
            folder / "bin" / "python",
            *renewed,
            *_trusted_hosts(plan["lock"]),
            folder / "lock.txt",
        ],
        "could not install the packages",
        f"Check the host's free disk and its network, and run this again. {_MIRRORS}",
    )
    (folder / "fingerprint").write_text(plan["fingerprint"])
