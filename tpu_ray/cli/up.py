"""tpu-ray up and down."""

from dataclasses import dataclass
from pathlib import Path

from tpu_ray.core.errors import InputError
from tpu_ray.deploy import up
from tpu_ray.deploy.gcloud import Gcloud
from tpu_ray.deploy.payload import Payload
from tpu_ray.deploy.remote.home import FOLDER
from tpu_ray.deploy.remote.node import DASHBOARD_PORT
from tpu_ray.deploy.ssh import Ssh
from tpu_ray.deploy.transport import Transport
from tpu_ray.tracking.outcome import caught
from tpu_ray.tracking.terminal import Terminal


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


def _what_next(hosts: Transport, slice_name: str, framework: str) -> str:
    dashboard = f"127.0.0.1:{DASHBOARD_PORT}"
    return (
        "\nTo train:\n"
        f"  {hosts.login()}\n"
        f"  source ~/{FOLDER}/activate\n"
        f"  python -m pipelines.run +slice={slice_name}{' workload=torch_lm' * (framework == 'torch_xla')}\n"
        f"For the dashboard at http://{dashboard}, a tunnel, and the token that it asks for:\n"
        f"  {hosts.login('-N', '-L', f'{DASHBOARD_PORT}:{dashboard}')}\n"
        f"  {hosts.login(command=f'cat {FOLDER}/token')}"
    )


def pod_up(options: PodOptions, framework: str, requirements: Path | None, force: bool, dry_run: bool) -> int:
    terminal = Terminal()
    with caught(terminal) as outcome:
        hosts, payload = options.transport(), Payload()
        payload.request(framework, requirements)
        if dry_run:
            terminal.say(up.rehearsal(hosts, up.UP_STEPS))
        else:
            terminal.say(_what_next(hosts, up.bring_up(hosts, payload, force, terminal.say), framework))
    return outcome.exit_code


def pod_down(options: PodOptions, dry_run: bool) -> int:
    terminal = Terminal()
    with caught(terminal) as outcome:
        if dry_run:
            terminal.say(up.rehearsal(options.transport(), up.DOWN_STEPS))
        else:
            up.take_down(options.transport(), terminal.say)
    return outcome.exit_code
