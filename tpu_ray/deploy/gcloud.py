"""Reaches the hosts through gcloud, with one command for all of a slice."""

import json
import re
import shlex
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from tpu_ray.core.errors import InputError
from tpu_ray.deploy.remote.home import FOLDER
from tpu_ray.deploy.remote.steps import KEPT_PAYLOAD, REPLY_MARK
from tpu_ray.deploy.tpus import MAX_AT_ONCE, NODE, NotFoundError, Tpu, find_tpus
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

_TPU = re.compile(r"\w[\w.@-]*", re.ASCII)
_NO_ANSWER_FIX = (
    "`gcloud compute tpus tpu-vm ssh` and `scp` must work for it. Try `ssh-add ~/.ssh/google_compute_engine`."
)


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
    """The transport for a TPU or a queued resource that is given by its name and zone."""

    program = "gcloud"

    def __init__(self, name: str, zone: str, project: str | None, timeout_s: float) -> None:
        super().__init__(timeout_s)
        user, at, self._name = checked_name(name, _TPU, "TPU").rpartition("@")
        self._user = user + at
        self._where = [f"--zone={checked_name(zone, _TPU, 'zone')}"]
        self._where += [f"--project={checked_name(project, HOST_NAME, 'project')}"] if project else []
        self.names = []
        self._tpus = [Tpu(self._name)]

    @property
    def head_tpu(self) -> str:
        return self._user + self._tpus[0].name

    def _gcloud(self, verb: str, *arguments: str, kind: str = NODE) -> list[str]:
        return ["gcloud", "compute", "tpus", kind, verb, *arguments, *self._where]

    def _describe(self, kind: str, name: str) -> dict[str, Any]:
        status, out, err = self._run([*self._gcloud("describe", name, kind=kind), "--format=json", "--quiet"])
        if status != 0:
            what = "TPU" if kind == NODE else "queued resource"
            error = NotFoundError if "NOT_FOUND" in err else InputError
            raise error(f"gcloud can't describe the {what} {name}:\n{err or 'it did not answer in time'}")
        return dict(json.loads(out))

    def connect(self, *, head_only: bool = False) -> None:
        super().connect()
        self._tpus = find_tpus(self._name, self._describe, alone=head_only)
        self.names = [name for tpu in self._tpus for name in self._workers(tpu)]

    def look_up(self) -> None:
        self.connect()

    def _workers(self, tpu: Tpu) -> list[str]:
        of = f" of {tpu.name}" * (len(self._tpus) > 1)
        return [f"worker {worker}{of} ({address})" for worker, address in enumerate(tpu.addresses)]

    def _asked(self, step: Step) -> list[Tpu]:
        return self._tpus[:1] if step.head_only else self._tpus

    def commands(self, step: Step) -> list[list[str]]:
        # `queued-resources ssh` is no help: it passes over a node that it can't reach, and stops at a failed batch.
        copies = [self._copy_command(step, tpu) for tpu in self._asked(step) if step.sends_payload]
        return copies + [self._step_command(step, tpu) for tpu in self._asked(step)]

    def _copy_command(self, step: Step, tpu: Tpu) -> list[str]:
        """The workers would share one standard input, so the payload can't go that way."""
        copy = self._gcloud("scp", KEPT_PAYLOAD, f"{self._user}{tpu.name}:{ARRIVAL}")
        return [*copy, *_worker_options(step, "scp")]

    def _step_command(self, step: Step, tpu: Tpu) -> list[str]:
        ssh = self._gcloud("ssh", self._user + tpu.name)
        return [*ssh, *_worker_options(step, "ssh"), f"--command={_repeatable(step)}"]

    def login(self, *ssh_options: str, command: str = "") -> str:
        rest = ["--", *ssh_options] if ssh_options else [f"--command={command}"] if command else []
        return shlex.join([*self._gcloud("ssh", self.head_tpu), "--worker=0", *rest])

    def _ask(self, step: Step, payload: bytes) -> dict[str, Reply]:
        first, *others = self._asked(step)
        if step.sends_payload:
            with tempfile.TemporaryDirectory() as folder:
                # scp gives the copy the same mode.
                Path(folder, KEPT_PAYLOAD).touch(mode=0o600)
                Path(folder, KEPT_PAYLOAD).write_bytes(payload)
                # One goes ahead, since gcloud makes its SSH key on first use.
                copy = partial(self._copy, step, folder)
                if failed := copy(first) | _from_each(copy, others):
                    return failed
        return _from_each(partial(self._replies, step), [first, *others])

    def _copy(self, step: Step, folder: str, tpu: Tpu) -> dict[str, Reply]:
        """Gives the failures."""
        status, _, err = self._run(self._copy_command(step, tpu), cwd=folder)
        if status == 0:
            return {}
        mentioned = set(re.findall(r"\d+(?:\.\d+){3}", err))
        workers = zip(self._workers(tpu), tpu.addresses, tpu.external_addresses, strict=True)
        named = [name for name, *addresses in workers if mentioned.intersection(addresses)]
        return dict.fromkeys(named or self._workers(tpu), self._no_reply(step, status, err, _NO_ANSWER_FIX))

    def _replies(self, step: Step, tpu: Tpu) -> dict[str, Reply]:
        status, out, err = self._run(self._step_command(step, tpu))
        replies = {reply["reached_at"]: reply for reply in replies_in(out)}
        silent = self._no_reply(step, status, err, _NO_ANSWER_FIX)
        addresses = tpu.addresses[:1] if step.head_only else tpu.addresses
        return {name: replies.get(at, silent) for name, at in zip(self._workers(tpu), addresses, strict=False)}


def _worker_options(step: Step, program: str) -> list[str]:
    workers = "--worker=0" if step.head_only else "--worker=all"
    return [workers, "--quiet", *(f"--{program}-flag={option}" for option in SSH_DEADLINES)]


def _from_each(ask: Callable[[Tpu], dict[str, Reply]], tpus: list[Tpu]) -> dict[str, Reply]:
    return {name: reply for replies in in_threads(ask, tpus, MAX_AT_ONCE) for name, reply in replies.items()}
