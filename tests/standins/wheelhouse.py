"""Stands in for a package index, with the packages that are installed here.

Each wheel has its distribution's real metadata and commands, so resolving and installing are real. In place of
gigabytes of files, it has a .pth file that leads to a folder of links to them. libtpu, which no test here loads, is
an empty placeholder.
"""

import json
import platform
import sys
import sysconfig
import tarfile
import zipfile
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tpu_ray.deploy.wheel import wheel_of

SITE_PACKAGES = Path(sysconfig.get_path("purelib"))


def _installed(name):
    try:
        return distribution(name)
    except PackageNotFoundError:
        pytest.skip(f"the stand-in index needs {name} to be installed")


def _needed_by(*requirements):
    waiting, seen = [*map(Requirement, requirements)], set()
    while waiting:
        wanted = waiting.pop()
        for extra in ("", *wanted.extras):
            if (key := (canonicalize_name(wanted.name), extra)) not in seen and wanted.name != "libtpu":
                seen.add(key)
                required = map(Requirement, _installed(wanted.name).requires or ())
                waiting += [each for each in required if not each.marker or each.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen}


def write_wheel(folder, name, version, files=None, info=None):
    metadata = {"METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n".encode()}
    file_name, content = wheel_of(name.replace("-", "_"), version, files or {}, metadata | (info or {}))
    (folder / file_name).write_bytes(content)
    return folder / file_name


def build_wheelhouse(folder, seen_at, packages_seen_at):
    """The hosts are to see `folder` at `seen_at`, and this Python's site-packages at `packages_seen_at`."""
    for part in ("wheels", "files"):
        (folder / part).mkdir(parents=True)
    for name in _needed_by("tpu-ray[tpu-jax,gcs,serve]", "pip") - {"tpu-ray"}:
        found = distribution(name)
        for top in {file.parts[0] for file in found.files} - {".."}:
            if not top.endswith((".dist-info", ".pth")) and not (folder / "files" / top).is_symlink():
                (folder / "files" / top).symlink_to(f"{packages_seen_at}/{top}")
        info = {file: text.encode() for file in ("METADATA", "entry_points.txt") if (text := found.read_text(file))}
        write_wheel(folder / "wheels", name, found.version, {f"{name}.pth": f"{seen_at}/files\n".encode()}, info)
    [pin] = {Requirement(each).specifier for each in _installed("jax").requires if each.startswith("libtpu")}
    write_wheel(folder / "wheels", "libtpu", str(pin).removeprefix("==").removesuffix(".*"))
    uv = _installed("uv")
    program = zipfile.ZipInfo(f"uv-{uv.version}.data/scripts/uv")
    program.external_attr = 0o100755 << 16
    with zipfile.ZipFile(write_wheel(folder / "wheels", "uv", uv.version), "a") as wheel:
        wheel.writestr(program, Path(sysconfig.get_path("scripts"), "uv").read_bytes())


def build_python_download(folder, seen_at):
    """This Python, packed as the downloads of uv are, and the list that offers it."""
    major, minor, patch = sys.version_info[:3]
    left_out = {"test", "site-packages", "dist-packages", "__pycache__", f"config-{major}.{minor}"}

    def needed(entry):
        return None if Path(entry.name).name.partition(f"-{platform.machine()}")[0] in left_out else entry

    with tarfile.open(folder / "python.tar.gz", "w:gz", compresslevel=0, dereference=True) as archive:
        archive.add(sys.executable, f"python/bin/python{major}.{minor}")
        archive.add(sysconfig.get_path("stdlib"), f"python/lib/python{major}.{minor}", filter=needed)
    offer = {
        "name": "cpython",
        "major": major,
        "minor": minor,
        "patch": patch,
        "os": "linux",
        "libc": "gnu",
        "arch": {"family": platform.machine()},
        "url": f"file://{seen_at}/python.tar.gz",
    }
    (folder / "pythons.json").write_text(json.dumps({"this-python": offer}))
