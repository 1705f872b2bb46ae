"""This host's Ray node."""

from __future__ import annotations

import ipaddress
import json
import os
import shlex
import shutil
import socket
from pathlib import Path
from typing import Any

from . import processes
from .environment import folder_of
from .home import GCS_PORT, ROOT, StepError, client_variables, run

DASHBOARD_PORT = 8265
NODES_MARK = "tpu-ray-roll-call "
# An upgrade first asks the running cluster for its jobs, in an environment that may have the module under this name.
_EARLIER_MODULE = "tpu_ray.cluster.bringup.roll_call"
# Ray would run its workers, and so the runtimes, at a lower priority than a command over SSH has.
NODE_VARIABLES = {"RAY_worker_niceness": "0"}
_DIAL_TIMEOUT_S = 10
_LOGS = ROOT / "logs"
# Not below ROOT: Ray's socket paths may have only 107 bytes.
_TEMP_PREFIX = "/tmp/tpu-ray-up-"


def reached_at() -> str:
    """The host's own end of this SSH connection. On GCE that is its internal address, from wherever one comes."""
    return [*os.environ.get("SSH_CONNECTION", "").split(), "", "", ""][2]


def address_for_peers() -> str:
    def usable(address: str) -> bool:
        return "." in address and ":" not in address and not ipaddress.ip_address(address).is_loopback

    if usable(reached_at()):
        return reached_at()
    summary, fix = "has no IPv4 address that its peers could reach", "Name the host by such an address in --hosts."
    for address in filter(usable, run(["hostname", "-I"], summary, fix).split()):
        return address
    raise StepError(summary, fix, cause="network_blocked")


def require_free_ports() -> None:
    for port in (GCS_PORT, DASHBOARD_PORT):
        with socket.socket() as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            try:
                probe.bind(("", port))
            except OSError:
                fix = f"End the program that `ss -ltnp sport = {port}` shows there."
                raise StepError(f"port {port}, which Ray's head needs, is taken", fix) from None


def own_address(plan: dict[str, Any]) -> str:
    """As the head sees it. Ray itself would retry a blocked port for minutes."""
    try:
        with socket.create_connection((plan["head"], GCS_PORT), _DIAL_TIMEOUT_S) as link:
            return str(link.getsockname()[0])
    except OSError as error:
        summary = f"can't reach Ray's head at {plan['head']}:{GCS_PORT}"
        raise StepError(summary, "Allow all TCP ports between the hosts.", str(error), "network_blocked") from None


def variables(plan: dict[str, Any]) -> dict[str, str]:
    inherited = {name: value for name, value in os.environ.items() if name not in ("RAY_ADDRESS", "RAY_AUTH_TOKEN")}
    path = f"{folder_of(plan) / 'bin'}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
    return {**inherited, **client_variables(), "PATH": path, "VIRTUAL_ENV": str(folder_of(plan))}


def write_activate(plan: dict[str, Any]) -> None:
    exported = {**client_variables(), "RAY_ADDRESS": "auto"}
    lines = [
        f". {shlex.quote(str(folder_of(plan) / 'bin' / 'activate'))}",
        "unset RAY_AUTH_TOKEN",
        *(f"export {name}={shlex.quote(value)}" for name, value in exported.items()),
    ]
    (ROOT / "activate").write_text("".join(f"{line}\n" for line in lines))


def start(plan: dict[str, Any], address: str, head: bool) -> None:
    temp = Path(_TEMP_PREFIX + plan["cluster"])
    temp.mkdir(mode=0o700, exist_ok=True)
    _LOGS.mkdir(exist_ok=True)
    if not (_LOGS / plan["cluster"]).is_symlink():
        (_LOGS / plan["cluster"]).symlink_to(temp)
    role = [f"--address={plan['head']}:{GCS_PORT}"]
    if head:
        dashboard = ["--dashboard-host=127.0.0.1", f"--dashboard-port={DASHBOARD_PORT}"]
        role = ["--head", f"--port={GCS_PORT}", *dashboard, "--disable-usage-stats"]
    run(
        [folder_of(plan) / "bin" / "ray", "start", *role, f"--node-ip-address={address}", f"--temp-dir={temp}"],
        "Ray did not start",
        f"Its logs are in {temp} there. Run this again when the cause is gone.",
        {**NODE_VARIABLES, **variables(plan), **processes.mark(plan["cluster"])},
    )


def remove_logs() -> None:
    for link in _LOGS.glob("*"):
        shutil.rmtree(_TEMP_PREFIX + link.name, ignore_errors=True)


def wait_for_nodes(plan: dict[str, Any], hosts: int) -> dict[str, Any]:
    """The cluster's nodes and slices, once that many hosts have joined."""
    python, address = folder_of(plan) / "bin" / "python", f"{plan['head']}:{GCS_PORT}"
    is_earlier = any(folder_of(plan).glob("lib/*/site-packages/tpu_ray/cluster/bringup/roll_call.py"))
    output = run(
        [python, "-m", _EARLIER_MODULE if is_earlier else "tpu_ray.deploy.wait_for_nodes", address, str(hosts)],
        "Ray does not answer",
        f"Its logs are in {_TEMP_PREFIX}{plan['cluster']} there. `tpu-ray down`, then `up`, starts it afresh.",
        variables(plan),
    )
    return dict(json.loads(output.rpartition(NODES_MARK)[2].splitlines()[0]))
