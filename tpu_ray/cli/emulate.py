"""tpu-ray emulate."""

import os
import shlex
import signal

from tpu_ray.core.signals import Interrupts
from tpu_ray.slices.shape import resolve_slice
from tpu_ray.tracking.outcome import INTERRUPTED, caught
from tpu_ray.tracking.terminal import Terminal


def keep_pod_up(slice_name: str, num_slices: int) -> int:
    terminal = Terminal()
    with caught(terminal) as outcome, Interrupts().installed(lambda: os._exit(INTERRUPTED)):
        shape = resolve_slice(slice_name)

        from tpu_ray.cluster.connection import ray_kept_quiet
        from tpu_ray.cluster.local import registry
        from tpu_ray.cluster.ray_internals import HAS_TOKEN_AUTHENTICATION, dashboard_url
        from tpu_ray.emulator.pod import emulate

        with ray_kept_quiet(), emulate(shape.name, num_slices) as pod:
            folder = registry.pods()[pod.address]
            registry.offer(folder, dashboard_url() or "")
            variables = registry.client_variables(folder, pod.address)
            exports = " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items() if value)
            terminal.say(
                f"An emulated {shape.name} is up at {pod.address}, until Ctrl-C.\n"
                f"tpu-ray and the pipeline find it by themselves: tpu-ray doctor --slice {shape.name}\n"
                f"For ray.init() and Ray's own commands: export {exports}\n"
                f"Dashboard: {dashboard_url()}" + f" (its token is in {folder / 'token'})" * HAS_TOKEN_AUTHENTICATION
            )
            while True:
                signal.pause()
    return outcome.exit_code
