"""Where the clusters that we start keep their files, so that another command can find one by its address."""

import os
import secrets
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tpu_ray.cluster import ray_internals
from tpu_ray.core.errors import InputError
from tpu_ray.host.probes.network import free_port

# Not TMPDIR: commands must agree on it, and Ray's socket paths below it may have only 107 bytes.
_ROOT = Path(f"/tmp/tpu-ray-{os.getuid()}")
LOOPBACK = "127.0.0.1"

CONFINED_TO_LOOPBACK = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Ray reports even when disabled. Nothing listens on the discard port.
    "RAY_USAGE_STATS_REPORT_URL": f"http://{LOOPBACK}:9/",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


def root() -> Path:
    _ROOT.mkdir(mode=0o700, exist_ok=True)
    found = _ROOT.lstat()
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode) or found.st_mode & 0o077:
        raise InputError(f"{_ROOT} must be a folder that only you can open, since it holds Ray's token. Remove it.")
    return _ROOT


def register(folder: Path, address: str) -> None:
    (folder / "address").write_text(address)


def offer(folder: Path, dashboard_url: str) -> None:
    """Lets `--cluster auto` pick this pod. A pod that a job started for itself may vanish at any time."""
    (folder / "offered").write_text(dashboard_url)


def dashboard_of(address: str) -> str:
    """Of an offered pod."""
    return (pods()[address] / "offered").read_text()


def pods() -> dict[str, Path]:
    """Folders by address, oldest first."""
    found = []
    for file in root().glob("*/address"):
        try:
            found.append((file.stat().st_mtime, file.read_text(), file.parent))
        except FileNotFoundError:
            continue
    return {address: folder for _, address, folder in sorted(found)}


def token_file(address: str) -> Path:
    return pods()[address] / "token"


def offered_addresses() -> list[str]:
    return [address for address, folder in reversed(pods().items()) if (folder / "offered").exists()]


def client_variables(folder: Path, address: str) -> dict[str, str | None]:
    """What a process needs to join the pod. None unsets."""
    return {
        **CONFINED_TO_LOOPBACK,
        "RAY_ADDRESS": address,
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": None,
        "RAY_AUTH_TOKEN_PATH": str(folder / "token"),
    }


@contextmanager
def new_cluster() -> Iterator[tuple[Path, str]]:
    """Gives a folder with a token, and an address. The registry lists them, and this process is set to use them."""
    folder = Path(tempfile.mkdtemp(prefix="", dir=root()))
    try:
        (folder / "token").write_text(secrets.token_hex(32))
        address = f"{LOOPBACK}:{free_port(LOOPBACK)}"
        register(folder, address)
        with ray_internals.ray_settings(client_variables(folder, address)):
            yield folder, address
    finally:
        shutil.rmtree(folder, ignore_errors=True)
