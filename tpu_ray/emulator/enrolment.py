"""What a Ray of our own needs before its first node starts."""

import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tpu_ray.cluster import ray_internals
from tpu_ray.emulator import registry
from tpu_ray.host.probes.network import free_port


@contextmanager
def enrolled() -> Iterator[tuple[Path, str]]:
    """Gives a folder with a token, and an address. The registry lists them, and this process is set to use them."""
    folder = Path(tempfile.mkdtemp(prefix="", dir=registry.root()))
    try:
        (folder / "token").write_text(secrets.token_hex(32))
        address = f"{registry.LOOPBACK}:{free_port(registry.LOOPBACK)}"
        registry.register(folder, address)
        with ray_internals.ray_settings(registry.client_variables(folder, address)):
            yield folder, address
    finally:
        shutil.rmtree(folder, ignore_errors=True)
