"""Asks a step of a pod's hosts, through plain SSH or through gcloud."""

import json
import re
import shlex
import shutil
import subprocess
import tempfile
from abc import ABC, abstractmethod
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from tpu_ray.cluster.bringup.remote.home import FOLDER
from tpu_ray.cluster.bringup.remote.steps import KEPT_PAYLOAD, REPLY_MARK
from tpu_ray.diagnosis.finding import Cause, Diagnosis, GangError
from tpu_ray.errors import InputError

Reply = dict[str, Any]

_ARRIVAL = f"{FOLDER}.zip"
_MOST_AT_ONCE = 64
_MOST_NAMED = 8
_DEADLINES = ("-oConnectTimeout=20", "-oServerAliveInterval=15")
_SSH_OPTIONS = ("-T", "-oBatchMode=yes", *_DEADLINES)
# ssh and gcloud hand names on to shells of their own, and take a leading dash for an option.
_HOST = re.compile(r"\w[\w.@:-]*", re.ASCII)
_TPU = re.compile(r"\w[\w.@-]*", re.ASCII)


@dataclass(frozen=True)
class Step:
    words: tuple[str, ...]
    head_only: bool = False
    sends_payload: bool = False

    @property
    def command(self) -> str:
        payload = _ARRIVAL if self.sends_payload else f"{FOLDER}/{KEPT_PAYLOAD}"
        return f"python3 -I ~/{payload} {shlex.join(self.words)}"


def _checked(text: str, pattern: re.Pattern[str], what: str) -> str:
    if not pattern.fullmatch(text):
        raise InputError(f"{text!r} is not the name of a {what}.")
    return text


def list_names(names: list[str]) -> str:
    return ", ".join(names[:_MOST_NAMED]) + f" and {len(names) - _MOST_NAMED} more" * (len(names) > _MOST_NAMED)


def _replies_in(output: str) -> list[Reply]:
    replies = []
    for line in output.splitlines():
        if line.startswith(REPLY_MARK):
            with suppress(ValueError):  # The connection broke in the middle of it.
                replies.append(json.loads(line.removeprefix(REPLY_MARK)))
    return replies


class Transport(ABC):
    program: str
    names: list[str]
    """Of the hosts, with the head first. `connect` may fill it."""

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s

    @abstractmethod
    def commands(self, step: Step) -> list[list[str]]: ...

    @abstractmethod
    def login(self, *ssh_options: str, command: str = "") -> str:
        """What a user types to get to the head."""

    @abstractmethod
    def _ask(self, step: Step, payload: bytes) -> dict[str, Reply]: ...

    def connect(self) -> None:
        if not shutil.which(self.program):
            raise InputError(f"`{self.program}` is not on the PATH.")

    def ask(self, step: Step, payload: bytes = b"") -> dict[str, Reply]:
        """Replies by host. Raises if any failed, naming each."""
        replies = self._ask(step, payload)
        failed = defaultdict(list)
        for name, reply in replies.items():
            if failure := reply.get("failure"):
                failed[failure["cause"], failure["summary"], failure["fix"]].append(name)
        findings = [
            Diagnosis(
                Cause(cause), f"{list_names(names)}: {summary}", fix, [], replies[names[0]]["failure"]["evidence"]
            )
            for (cause, summary, fix), names in failed.items()
        ]
        if findings:
            raise GangError(findings[0], findings)
        return replies

    def _run(self, command: list[str], stdin: bytes = b"", cwd: str | None = None) -> tuple[int | None, str, str]:
        """The status, which is None if it ran out of time, and both outputs."""
        pipe = subprocess.PIPE
        with subprocess.Popen(command, cwd=cwd, stdin=pipe, stdout=pipe, stderr=pipe) as process:
            try:
                out, err = process.communicate(stdin, self._timeout_s)
                status = process.returncode
            except subprocess.TimeoutExpired as late:
                out, err, status = late.stdout or b"", late.stderr or b"", None
            finally:
                if process.poll() is None:
                    with suppress(psutil.Error):
                        for child in psutil.Process(process.pid).children(recursive=True):
                            child.kill()
                    process.kill()
        return status, out.decode(errors="replace"), err.decode(errors="replace").strip()[-1500:]

    def _no_reply(self, step: Step, status: int | None, evidence: str, fix: str) -> Reply:
        cause, summary = Cause.HOST_MISSING, f"no answer through {self.program}"
        if status is None:
            cause, summary = Cause.HOST_STALLED, f"`{step.words[0]}` did not end in {self._timeout_s:g} s"
            fix = "Check the host and its network. If it is only slow, raise --step-timeout."
        return {"failure": {"cause": cause, "summary": summary, "fix": fix, "evidence": evidence}}


class Ssh(Transport):
    program = "ssh"

    def __init__(self, hosts: str, timeout_s: float) -> None:
        super().__init__(timeout_s)
        self.names = [_checked(host.strip(), _HOST, "host") for host in hosts.strip(", ").split(",")]
        if twice := [name for name in self.names if self.names.count(name) > 1]:
            raise InputError(f"--hosts names {twice[0]} twice.")

    def commands(self, step: Step) -> list[list[str]]:
        receive = f"(umask 077 && cat > ~/{_ARRIVAL}) && " * step.sends_payload
        names = self.names[:1] if step.head_only else self.names
        return [["ssh", *_SSH_OPTIONS, name, receive + step.command] for name in names]

    def login(self, *ssh_options: str, command: str = "") -> str:
        return shlex.join(["ssh", *ssh_options, self.names[0], *filter(None, [command])])

    def _ask(self, step: Step, payload: bytes) -> dict[str, Reply]:
        fix = "`ssh HOST python3 -V` must work without a question: give the host your key, and accept its own."

        def ask(command: list[str]) -> Reply:
            status, out, err = self._run(command, payload)
            return (_replies_in(out) or [self._no_reply(step, status, err, fix)])[-1]

        pool = ThreadPoolExecutor(_MOST_AT_ONCE)
        try:
            return dict(zip(self.names, pool.map(ask, self.commands(step)), strict=False))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def _repeatable(step: Step) -> str:
    """gcloud runs a command again if its connection drops. By then the step has moved its payload, or removed it."""
    if not step.sends_payload:
        return step.command
    again = Step(step.words).command
    if step.words == ("down",):
        reply = shlex.quote(f'\\n{REPLY_MARK}{{"changed": true, "reached_at": "%s"}}\\n')
        done = f'printf {reply} "$(echo $SSH_CONNECTION | cut -d" " -f3)"'
        again = f"if [ -e ~/{FOLDER} ]; then {again}; else {done}; fi"
    return f"if [ -e ~/{_ARRIVAL} ]; then {step.command}; else {again}; fi"


class Gcloud(Transport):
    program = "gcloud"

    def __init__(self, name: str, zone: str, project: str | None, timeout_s: float) -> None:
        super().__init__(timeout_s)
        self._name = _checked(name, _TPU, "TPU")
        self._where = [f"--zone={_checked(zone, _TPU, 'zone')}"]
        self._where += [f"--project={_checked(project, _HOST, 'project')}"] if project else []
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
        copy = [*self._gcloud("scp", KEPT_PAYLOAD, f"{self._name}:{_ARRIVAL}"), *workers]
        copy += [f"--scp-flag={option}" for option in _DEADLINES]
        run = [*self._gcloud("ssh", self._name), *workers, *(f"--ssh-flag={option}" for option in _DEADLINES)]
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
        replies = {reply["reached_at"]: reply for reply in _replies_in(out)}
        silent = self._no_reply(step, status, err, fix)
        addresses = self._addresses[:1] if step.head_only else self._addresses
        return {name: replies.get(address, silent) for name, address in zip(self.names, addresses, strict=False)}

    def _named_in(self, errors: str) -> list[str]:
        mentioned = set(re.findall(r"\d+(?:\.\d+){3}", errors))
        workers = zip(self.names, self._addresses, self._external_addresses, strict=True)
        return [name for name, *addresses in workers if mentioned.intersection(addresses)]
