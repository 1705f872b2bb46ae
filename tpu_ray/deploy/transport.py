"""Asks a step of a pod's hosts. `ssh.py` and `gcloud.py` are the two ways to reach them."""

import json
import re
import shlex
import shutil
import subprocess
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import psutil

from tpu_ray.core.errors import Cause, Diagnosis, GangError, InputError
from tpu_ray.deploy.remote.home import FOLDER
from tpu_ray.deploy.remote.steps import KEPT_PAYLOAD, REPLY_MARK

Reply = dict[str, Any]
_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

ARRIVAL = f"{FOLDER}.zip"
"""Where a payload lands, below a host's home. Its step then moves it to KEPT_PAYLOAD."""
SSH_DEADLINES = ("-oConnectTimeout=20", "-oServerAliveInterval=15")
# ssh and gcloud hand names on to shells of their own, and take a leading dash for an option.
HOST_NAME = re.compile(r"\w[\w.@:-]*", re.ASCII)
_MAX_NAMED = 8


@dataclass(frozen=True)
class Step:
    """One thing to ask of the hosts."""

    words: tuple[str, ...]
    head_only: bool = False
    sends_payload: bool = False

    @property
    def command(self) -> str:
        payload = ARRIVAL if self.sends_payload else f"{FOLDER}/{KEPT_PAYLOAD}"
        return f"python3 -I ~/{payload} {shlex.join(self.words)}"


def checked_name(text: str, pattern: re.Pattern[str], what: str) -> str:
    if not pattern.fullmatch(text):
        raise InputError(f"{text!r} is not the name of a {what}.")
    return text


def list_names(names: list[str]) -> str:
    return ", ".join(names[:_MAX_NAMED]) + f" and {len(names) - _MAX_NAMED} more" * (len(names) > _MAX_NAMED)


def in_threads(work: Callable[[_Item], _Result], items: Iterable[_Item], at_once: int) -> list[_Result]:
    """After an error or Ctrl-C, no more is begun."""
    pool = ThreadPoolExecutor(at_once)
    try:
        return list(pool.map(work, items))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def replies_in(output: str) -> list[Reply]:
    replies = []
    for line in output.splitlines():
        if line.startswith(REPLY_MARK):
            with suppress(ValueError):  # The connection broke in the middle of it.
                replies.append(json.loads(line.removeprefix(REPLY_MARK)))
    return replies


class Transport(ABC):
    """Runs a step on the hosts, and reads their replies."""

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

    @property
    def head_tpu(self) -> str | None:
        """The head's slice, as gcloud takes it."""
        return None

    def look_up(self) -> None:  # noqa: B027
        """Finds out what `commands` needs, without reaching a host."""

    def connect(self, *, head_only: bool = False) -> None:
        """`head_only` is enough for `login`, and works while another slice is away."""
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
