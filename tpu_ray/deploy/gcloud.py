"""Reaches the hosts through gcloud, with one command for all."""

import json
import re
import shlex
import tempfile
from pathlib import Path

from tpu_ray.core.errors import Cause, Diagnosis, GangError, InputError
from tpu_ray.deploy.remote.home import FOLDER
from tpu_ray.deploy.remote.steps import KEPT_PAYLOAD, REPLY_MARK
from tpu_ray.deploy.transport import (
    ARRIVAL,
    HOST_NAME,
    SSH_DEADLINES,
    Reply,
    Step,
    Transport,
    checked_name,
    replies_in,
)

_TPU = re.compile(r"\w[\w.@-]*", re.ASCII)


def _repeatable(step: Step) -> str:
    """gcloud runs a command again if its connection drops. By then the step has moved its payload, or removed it."""
    if not step.sends_payload:
        return step.command
    again = Step(step.words).command
    if step.words == ("down",):
        reply = shlex.quote(f'\\n{REPLY_MARK}{{"changed": true, "reached_at": "%s"}}\\n')
        done = f'printf {reply} "$(echo $SSH_CONNECTION | cut -d" " -f3)"'
        again = f"if [ -e ~/{FOLDER} ]; then {again}; else {done}; fi"
    return f"if [ -e ~/{ARRIVAL} ]; then {step.command}; else {again}; fi"


class Gcloud(Transport):
    """The transport for a pod that is given by its name and zone."""

    program = "gcloud"

    def __init__(self, name: str, zone: str, project: str | None, timeout_s: float) -> None:
        super().__init__(timeout_s)
        self._name = checked_name(name, _TPU, "TPU")
        self._where = [f"--zone={checked_name(zone, _TPU, 'zone')}"]
        self._where += [f"--project={checked_name(project, HOST_NAME, 'project')}"] if project else []
        self.names = []
        self._addresses: list[str] = []
        self._external_addresses: list[str | None] = []

    def _gcloud(self, verb: str, *arguments: str) -> list[str]:
        return ["gcloud", "compute", "tpus", "tpu-vm", verb, *arguments, *self._where]

    def connect(self) -> None:
        super().connect()
        tpu = self._name.rpartition("@")[2]
        status, out, err = self._run([*self._gcloud("describe", tpu), "--format=json", "--quiet"])
        if status != 0:
            raise InputError(f"gcloud can't describe the TPU {tpu}:\n{err or 'it did not answer in time'}")
        found = json.loads(out)
        if (state := found.get("state")) != "READY":
            cause = Cause.PREEMPTED if state == "PREEMPTED" else Cause.HOST_MISSING
            raise GangError(Diagnosis(cause, f"the TPU {tpu} is {state}", "Wait until it is READY, or make a new one."))
        # A worker has an endpoint on each of its networks. gcloud's ParseWorkerFlag takes the same stride.
        endpoints = found["networkEndpoints"][:: max(1, len(found.get("networkConfigs", ())))]
        self._addresses = [endpoint["ipAddress"] for endpoint in endpoints]
        self._external_addresses = [endpoint.get("accessConfig", {}).get("externalIp") for endpoint in endpoints]
        self.names = [f"worker {worker} ({address})" for worker, address in enumerate(self._addresses)]

    def commands(self, step: Step) -> list[list[str]]:
        workers = ["--worker=0" if step.head_only else "--worker=all", "--quiet"]
        # The workers would share one standard input, so the payload can't go that way.
        copy = [*self._gcloud("scp", KEPT_PAYLOAD, f"{self._name}:{ARRIVAL}"), *workers]
        copy += [f"--scp-flag={option}" for option in SSH_DEADLINES]
        run = [*self._gcloud("ssh", self._name), *workers, *(f"--ssh-flag={option}" for option in SSH_DEADLINES)]
        run += [f"--command={_repeatable(step)}"]
        return [copy, run] if step.sends_payload else [run]

    def login(self, *ssh_options: str, command: str = "") -> str:
        rest = ["--", *ssh_options] if ssh_options else [f"--command={command}"] if command else []
        return shlex.join([*self._gcloud("ssh", self._name), "--worker=0", *rest])

    def _ask(self, step: Step, payload: bytes) -> dict[str, Reply]:
        *copies, run = self.commands(step)
        fix = "`gcloud compute tpus tpu-vm ssh` and `scp` must work for it. Try `ssh-add ~/.ssh/google_compute_engine`."
        with tempfile.TemporaryDirectory() as folder:
            # scp gives the copy the same mode.
            Path(folder, KEPT_PAYLOAD).touch(mode=0o600)
            Path(folder, KEPT_PAYLOAD).write_bytes(payload)
            for copy in copies:
                status, _, err = self._run(copy, cwd=folder)
                if status != 0:
                    return dict.fromkeys(self._named_in(err) or self.names, self._no_reply(step, status, err, fix))
        status, out, err = self._run(run)
        replies = {reply["reached_at"]: reply for reply in replies_in(out)}
        silent = self._no_reply(step, status, err, fix)
        addresses = self._addresses[:1] if step.head_only else self._addresses
        return {name: replies.get(address, silent) for name, address in zip(self.names, addresses, strict=False)}

    def _named_in(self, errors: str) -> list[str]:
        mentioned = set(re.findall(r"\d+(?:\.\d+){3}", errors))
        workers = zip(self.names, self._addresses, self._external_addresses, strict=True)
        return [name for name, *addresses in workers if mentioned.intersection(addresses)]
