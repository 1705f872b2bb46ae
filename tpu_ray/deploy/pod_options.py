"""Which VMs a command is for. Those of the last `up` are remembered, so that `submit` finds them."""

import json
import os
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from tpu_ray.core.errors import InputError
from tpu_ray.core.files import write_file
from tpu_ray.deploy.gcloud import Gcloud
from tpu_ray.deploy.ssh import Ssh
from tpu_ray.deploy.transport import Transport


@dataclass(frozen=True)
class PodOptions:
    """The options that say which VMs `up` and `down` are for, and how to reach them."""

    name: str | None
    zone: str | None
    project: str | None
    hosts: str | None
    step_timeout_s: float

    def transport(self) -> Transport:
        if self.hosts is not None and not (self.name or self.zone or self.project):
            return Ssh(self.hosts, self.step_timeout_s)
        if self.hosts is None and self.name and self.zone:
            return Gcloud(self.name, self.zone, self.project, self.step_timeout_s)
        raise InputError("Give either a TPU's NAME with --zone, or --hosts a,b,c,d.")

    def as_found(self, hosts: Transport) -> "PodOptions":
        """The same options, whether a queued resource was named or any of its nodes."""
        return replace(self, name=hosts.head_tpu)


def _pod_file() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or "~/.config", "tpu-ray", "pod.json").expanduser()


def last_pod() -> PodOptions | None:
    with suppress(OSError, ValueError, TypeError, KeyError):
        return PodOptions(**json.loads(_pod_file().read_text())["pod"])
    return None


def remember_pod(options: PodOptions) -> None:
    """Its token stays on the pod."""
    write_file(_pod_file(), json.dumps({"version": 1, "pod": asdict(options)}).encode())


def forget_pod(options: PodOptions) -> None:
    if (last := last_pod()) and (last.name, last.zone, last.hosts) == (options.name, options.zone, options.hosts):
        _pod_file().unlink()
