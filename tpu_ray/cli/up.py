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


def _what_next(hosts: Transport, slice_name: str, num_slices: int, framework: str) -> str:
    dashboard = f"127.0.0.1:{DASHBOARD_PORT}"
    count = f" num_slices={num_slices}" * (num_slices > 1)
    train = f"python -m pipelines.run +slice={slice_name}{count}{' workload=torch_lm' * (framework == 'torch_xla')}"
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
            slice_name, num_slices = up.bring_up(hosts, payload, force, terminal.say)
            remember_pod(options.as_found(hosts))
            terminal.say(_what_next(hosts, slice_name, num_slices, framework))
    return outcome.exit_code


def pod_down(options: PodOptions, dry_run: bool) -> int:
    terminal = Terminal()
    with caught(terminal) as outcome:
        hosts = options.transport()
        if dry_run:
            terminal.say(up.rehearsal(hosts, up.DOWN_STEPS))
        else:
            up.take_down(hosts, terminal.say)
            forget_pod(options)
            forget_pod(options.as_found(hosts))
    return outcome.exit_code
