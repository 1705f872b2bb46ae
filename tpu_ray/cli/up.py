"""tpu-ray up and down."""

from pathlib import Path

from tpu_ray.deploy import up
from tpu_ray.deploy.payload import Payload
from tpu_ray.deploy.pod_options import PodOptions, forget_pod, remember_pod
from tpu_ray.deploy.remote.home import FOLDER
from tpu_ray.deploy.remote.node import DASHBOARD_PORT
from tpu_ray.deploy.transport import Transport
from tpu_ray.tracking.outcome import caught
from tpu_ray.tracking.terminal import Terminal


def _what_next(hosts: Transport, slice_name: str, framework: str) -> str:
    dashboard = f"127.0.0.1:{DASHBOARD_PORT}"
    train = f"python -m pipelines.run +slice={slice_name}{' workload=torch_lm' * (framework == 'torch_xla')}"
    return (
        f"\nTo train from here: tpu-ray submit --follow {train.split(maxsplit=3)[-1]}\nOr on the pod:\n"
        f"  {hosts.login()}\n"
        f"  source ~/{FOLDER}/activate\n"
        f"  {train}\n"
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
            slice_name = up.bring_up(hosts, payload, force, terminal.say)
            remember_pod(options)
            terminal.say(_what_next(hosts, slice_name, framework))
    return outcome.exit_code


def pod_down(options: PodOptions, dry_run: bool) -> int:
    terminal = Terminal()
    with caught(terminal) as outcome:
        if dry_run:
            terminal.say(up.rehearsal(options.transport(), up.DOWN_STEPS))
        else:
            up.take_down(options.transport(), terminal.say)
            forget_pod(options)
    return outcome.exit_code
