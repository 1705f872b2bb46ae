"""Reaches the hosts through plain SSH, with a connection to each."""

import shlex

from tpu_ray.core.errors import InputError
from tpu_ray.deploy.transport import (
    ARRIVAL,
    HOST_NAME,
    SSH_DEADLINES,
    Reply,
    Step,
    Transport,
    checked_name,
    in_threads,
    replies_in,
)

_MAX_AT_ONCE = 64
_SSH_OPTIONS = ("-T", "-oBatchMode=yes", *SSH_DEADLINES)


class Ssh(Transport):
    """The transport for hosts that are given by their addresses."""

    program = "ssh"

    def __init__(self, hosts: str, timeout_s: float) -> None:
        super().__init__(timeout_s)
        self.names = [checked_name(host.strip(), HOST_NAME, "host") for host in hosts.strip(", ").split(",")]
        if twice := [name for name in self.names if self.names.count(name) > 1]:
            raise InputError(f"--hosts names {twice[0]} twice.")

    def commands(self, step: Step) -> list[list[str]]:
        receive = f"(umask 077 && cat > ~/{ARRIVAL}) && " * step.sends_payload
        names = self.names[:1] if step.head_only else self.names
        return [["ssh", *_SSH_OPTIONS, name, receive + step.command] for name in names]

    def login(self, *ssh_options: str, command: str = "") -> str:
        return shlex.join(["ssh", *ssh_options, self.names[0], *filter(None, [command])])

    def _ask(self, step: Step, payload: bytes) -> dict[str, Reply]:
        fix = "`ssh HOST python3 -V` must work without a question: give the host your key, and accept its own."

        def ask(command: list[str]) -> Reply:
            status, out, err = self._run(command, payload)
            return (replies_in(out) or [self._no_reply(step, status, err, fix)])[-1]

        return dict(zip(self.names, in_threads(ask, self.commands(step), _MAX_AT_ONCE), strict=False))
