"""A wheel of the tpu_ray that is running, whether that came from a checkout, a wheel or a git URL.

A build backend would need the source tree, which only the first has.
"""

import base64
import csv
import hashlib
import io
import zipfile
from collections.abc import Mapping
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from tpu_ray.core.errors import InputError

_PACKAGES = Path(__file__).parents[2]
_WHEEL = "Wheel-Version: 1.0\nGenerator: tpu-ray\nRoot-Is-Purelib: true\nTag: py3-none-any\n"


def zipped(files: Mapping[str, bytes]) -> bytes:
    """With no dates in it, so that the same files give the same bytes."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in sorted(files.items()):
            entry = zipfile.ZipInfo(name)
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, content)
    return buffer.getvalue()


def files_below(folder: Path, prefix: str) -> dict[str, bytes]:
    paths = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {
        f"{prefix}/{path.as_posix()}": (folder / path).read_bytes()
        for path in paths
        if not any(part.startswith((".", "__pycache__")) for part in path.parts)
    }


def wheel_of(name: str, version: str, files: Mapping[str, bytes], info: Mapping[str, bytes]) -> tuple[str, bytes]:
    """Its file name and content. `info` holds the files of the dist-info folder."""
    folder = f"{name}-{version}.dist-info"
    files = {**files, **{f"{folder}/{file}": content for file, content in {**info, "WHEEL": _WHEEL.encode()}.items()}}
    record = io.StringIO()
    rows = csv.writer(record)
    for path, content in sorted(files.items()):
        digest = base64.urlsafe_b64encode(hashlib.sha256(content).digest()).rstrip(b"=").decode()
        rows.writerow([path, f"sha256={digest}", len(content)])
    rows.writerow([f"{folder}/RECORD", "", ""])
    return f"{name}-{version}-py3-none-any.whl", zipped({**files, f"{folder}/RECORD": record.getvalue().encode()})


def own_wheel() -> tuple[str, bytes]:
    try:
        installed = distribution("tpu-ray")
    except PackageNotFoundError:
        raise InputError("tpu_ray is not installed, so its dependencies are unknown. Run `pip install -e .`") from None
    files = files_below(_PACKAGES / "tpu_ray", "tpu_ray") | files_below(_PACKAGES / "pipelines", "pipelines")
    if "pipelines/conf/config.yaml" not in files:  # A checkout has it beside the package.
        files |= files_below(_PACKAGES / "conf", "pipelines/conf")
    texts = {name: installed.read_text(name) for name in ("METADATA", "entry_points.txt", "licenses/LICENSE")}
    return wheel_of("tpu_ray", installed.version, files, {name: text.encode() for name, text in texts.items() if text})
