"""Reaches a cluster's dashboard, through which Ray takes jobs: that of an emulated pod, or of the last `up`."""

import os
import shlex
import subprocess
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from tempfile import TemporaryFile

import psutil

from tpu_ray.cluster.connection import answers, ray_answers
from tpu_ray.cluster.local import registry
from tpu_ray.cluster.ray_internals import ray_settings
from tpu_ray.core.errors import Cause, Diagnosis, GangError, InputError
from tpu_ray.core.redaction import remember
from tpu_ray.deploy.pod_options import last_pod
from tpu_ray.deploy.remote import home
from tpu_ray.deploy.remote.node import DASHBOARD_PORT
from tpu_ray.deploy.transport import Transport
from tpu_ray.host.probes.network import free_port

_SSH_TIMEOUT_S = 120


@contextmanager
def dashboard(address: str | None) -> Iterator[str]:
    """Gives its URL. Meanwhile Ray's clients have its token."""
    # Ray's clients prefer these to the address that they are given.
    variables: dict[str, str | None] = {"RAY_ADDRESS": None, "RAY_API_SERVER_ADDRESS": None}
    named = address or os.environ.get("RAY_API_SERVER_ADDRESS") or os.environ.get("RAY_ADDRESS", "")
    emulated = {own: registry.dashboard_of(own) for own in filter(ray_answers, registry.offered_addresses())}
    with ExitStack() as tunnel:
        if pod := next((own for own, url in emulated.items() if url and named in ("", own, url)), None):
            url, variables = emulated[pod], registry.client_variables(registry.pods()[pod], pod) | variables
        elif named.startswith(("http://", "https://")):
            url = named
        elif address or named not in ("", "auto", home.cluster_address()):
            raise InputError("Jobs go through the cluster's dashboard. Give --address http://HOST:8265.")
        elif home.cluster_address() and answers(registry.LOOPBACK, DASHBOARD_PORT):
            url = f"http://{registry.LOOPBACK}:{DASHBOARD_PORT}"
            variables |= {**home.client_variables(), "RAY_AUTH_TOKEN": None}
        elif options := last_pod():
            (hosts := options.transport()).connect(head_only=True)
            variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": _token_of(hosts), "RAY_AUTH_TOKEN_PATH": None}
            url = tunnel.enter_context(_tunnel_to(hosts))
        else:
            raise InputError(
                "No cluster is known here. Run `tpu-ray up` or `tpu-ray emulate v4-32`, or give --address with a "
                "dashboard's URL."
            )
        with ray_settings(variables):
            yield url


def _unreachable(hosts: Transport, evidence: bytes) -> GangError:
    fix = f"`{hosts.login()}` must work. If the pod was recreated, run `tpu-ray up` again."
    summary = "the pod of the last `tpu-ray up` can't be reached"
    return GangError(Diagnosis(Cause.HOST_MISSING, summary, fix, evidence=evidence.decode(errors="replace")[-1500:]))


def _token_of(hosts: Transport) -> str:
    command = shlex.split(hosts.login(command=f"cat {home.FOLDER}/token"))
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SSH_TIMEOUT_S)
    except subprocess.TimeoutExpired as late:
        raise _unreachable(hosts, late.stderr or b"") from None
    if done.returncode or not (words := done.stdout.decode(errors="replace").split()):
        raise _unreachable(hosts, done.stderr)
    remember(words[-1])  # A login script may print before it.
    return words[-1]


@contextmanager
def _tunnel_to(hosts: Transport) -> Iterator[str]:
    here, port = registry.LOOPBACK, free_port(registry.LOOPBACK)
    options = "-N", "-oExitOnForwardFailure=yes", "-L", f"{here}:{port}:{here}:{DASHBOARD_PORT}"
    with TemporaryFile() as said:
        ssh = psutil.Popen(shlex.split(hosts.login(*options)), stdin=subprocess.DEVNULL, stdout=said, stderr=said)
        try:
            deadline = time.monotonic() + _SSH_TIMEOUT_S
            while not answers(here, port):
                if ssh.poll() is not None or time.monotonic() > deadline:
                    said.seek(0)
                    raise _unreachable(hosts, said.read())
                time.sleep(0.1)
            yield f"http://{here}:{port}"
        finally:
            with suppress(psutil.Error):  # gcloud runs ssh as its child.
                for process in (*ssh.children(recursive=True), ssh):
                    process.kill()
                ssh.wait()
