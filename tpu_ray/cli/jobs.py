"""tpu-ray submit, jobs, logs and cancel: a thin layer over Ray Jobs."""

import asyncio
import logging
import os
import shlex
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ray.job_submission import JobDetails, JobStatus, JobSubmissionClient
from ray.util.state import list_placement_groups

from tpu_ray.cli.options import SliceOptions
from tpu_ray.cli.report import Report, reported
from tpu_ray.cli.scripts.bundle import Bundle, bundle_program, parse_program
from tpu_ray.cli.scripts.project import git_root
from tpu_ray.cluster.ray_internals import REFUSALS
from tpu_ray.core import transfer
from tpu_ray.core.errors import InputError
from tpu_ray.core.redaction import remember_all, secrets_in_arguments, secrets_in_env
from tpu_ray.core.text import clipped, columns
from tpu_ray.deploy.dashboard import dashboard
from tpu_ray.host.probes.chips import safe_command
from tpu_ray.runtime.script import Program
from tpu_ray.tracking.outcome import BAD_INPUT, DIAGNOSED, FINE, INTERRUPTED
from tpu_ray.tracking.ray_job import STOP_WAIT

_COMMAND = "tpu_ray_command"
# After the save, the driver collects the script's files and concludes its record.
_TIDYING_S = 120
# Ray's dashboard takes an upload of 100 MiB, and an archive adds to each file.
_MAX_BYTES = 90 * 2**20
# Ray logs an entrypoint, and a command may hold secrets.
_START_FILE = ".tpu-ray-job.sh"
_MAX_GROUPS = 10_000
_FAILURES: tuple[type[Exception], ...] = (*REFUSALS, OSError, RuntimeError)
_EXIT_CODES = {JobStatus.SUCCEEDED: FINE, JobStatus.FAILED: DIAGNOSED, JobStatus.STOPPED: INTERRUPTED}


@contextmanager
def _client(address: str | None) -> Iterator[JobSubmissionClient]:
    # Ray tells of each upload, and how to make it smaller with settings that `submit` does not have.
    logging.disable(logging.WARNING)
    with dashboard(address) as url:
        try:
            yield JobSubmissionClient(url)
        except _FAILURES as error:
            raise InputError(
                f"Ray's dashboard at {url} refused or did not answer: {clipped(str(error), 600)}"
            ) from None


def _pipeline_command(words: list[str], working_dir: Path | None) -> tuple[Bundle, list[str]]:
    bundle = bundle_program(Program("-c", "", ()), working_dir or git_root(Path.cwd()) or Path.cwd(), _MAX_BYTES)
    if not (overrides := [at for at, word in enumerate(words) if "=" in word and not word.startswith("-")]):
        raise InputError("Give the overrides that `python -m pipelines.run` takes, or --slice NAME and a script.")
    # Hydra wants all overrides side by side, and takes the last of two.
    words = [*words[: overrides[0]], "timeouts.slice_busy_s=inf", *words[overrides[0] :]]
    _check_overrides(words)
    return bundle, ["pipelines.run", *words]


def _check_overrides(words: list[str]) -> None:
    """The user may have left by the time the job fails. Hydra can't check a sweep, or folders that only the pod has."""
    if not any(word in ("-m", "--multirun") or (word.startswith("/") and not os.path.exists(word)) for word in words):
        command = [sys.executable, "-m", "pipelines.run", "--cfg", "job", *words]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True)
        if done.returncode == BAD_INPUT:
            raise InputError(done.stderr.strip().removeprefix("Error: "))


def _script_command(
    words: list[str], parsed: dict[str, Any], working_dir: Path | None, save_s: float
) -> tuple[Bundle, list[str]]:
    given = {name: parsed[name] for name in ("slice_name", "cluster", "framework", "env", "python")}
    spec = SliceOptions(**given, skip_checks=parsed["skip_check"], timeouts=parsed["timeout"]).spec()
    remember_all(secrets_in_env(spec.env))
    working_dir = Path(parsed["working_dir"]) if parsed["working_dir"] else working_dir
    bundle = bundle_program(parse_program(list(parsed["program"])), working_dir, _MAX_BYTES)
    program, options = bundle.program, words[: -len(parsed["program"])]
    ours = ["--timeout", "slice_busy_s=inf", "--timeout", f"save_s={save_s:g}"]
    options = options[:-1] if options[-1] == "--" else options
    # Of two equal options, the last counts.
    options += ["--working-dir", os.path.relpath(".", program.folder)] * bool(bundle.files)
    target = [program.target] if program.form == "file" else [program.form, program.target]
    return bundle, ["tpu_ray.cli", "exec", *ours, *options, *target, *program.arguments]


def submit_job(
    words: list[str],
    as_script: dict[str, Any] | None,
    address: str | None,
    working_dir: Path | None,
    save_s: float,
    follow: bool,
) -> int:
    """`as_script` is what `exec` makes of the words, unless they are for the pipeline."""
    exit_code = FINE
    with reported(False) as report:
        remember_all(secrets_in_arguments(words))
        if as_script:
            bundle, command = _script_command(words, as_script, working_dir, save_s)
        else:
            bundle, command = _pipeline_command(words, working_dir)
        start, name = shlex.quote(bundle.program.folder), f"{datetime.now():%m%d-%H%M%S}-{uuid.uuid4().hex[:4]}"
        shown = safe_command(words)
        with _client(address) as client, TemporaryDirectory() as folder:
            for chunk in bundle.chunks:
                transfer.write(Path(folder), chunk)
            script = f"mkdir -p {start} && cd {start} && exec python -m {shlex.join(command)}\n"
            Path(folder, _START_FILE).write_bytes(os.fsencode(script))
            report.show(bundle.note or "No files are shipped.")
            client.submit_job(
                entrypoint=f"exec sh {_START_FILE} {shlex.quote(shown)}",
                submission_id=name,
                metadata={_COMMAND: shown},
                runtime_env={"working_dir": folder, "env_vars": {STOP_WAIT: str(round(save_s + _TIDYING_S))}},
            )
            report.show(f"Submitted {name}\n  tpu-ray logs --follow {name}\n  tpu-ray cancel {name}")
            if follow:
                exit_code = _follow(client, name, report)
    return report.exit_code or exit_code


def _jobs(client: JobSubmissionClient) -> list[JobDetails]:
    """Oldest first."""
    return sorted((job for job in client.list_jobs() if job.submission_id), key=lambda job: job.start_time or 0)


def _find(client: JobSubmissionClient, name: str | None) -> JobDetails:
    """Without a name, the newest that `submit` has started."""
    wanted = [job for job in _jobs(client) if (job.submission_id == name if name else _COMMAND in (job.metadata or {}))]
    if not wanted:
        raise InputError(f"The cluster has no job {name or 'from `tpu-ray submit`'}. `tpu-ray jobs` lists them.")
    return wanted[-1]


def list_jobs(address: str | None, as_json: bool) -> int:
    def state_of(job: JobDetails) -> str:
        if job.status is not JobStatus.RUNNING or _COMMAND not in (job.metadata or {}):
            return job.status.value.lower()
        own = {group.state for group in groups if group.creator_job_id == job.job_id}
        return "running" if "CREATED" in own else "waiting" if job.job_id else "starting"

    with reported(as_json) as report, _client(address) as client:
        groups = list_placement_groups(client.get_address(), limit=_MAX_GROUPS, raise_on_missing_output=False)
        report.fields["jobs"] = rows = [
            {
                "job": str(job.submission_id),
                "state": state_of(job),
                "submitted": f"{datetime.fromtimestamp((job.start_time or 0) / 1000):%Y-%m-%d %H:%M}",
                "command": (job.metadata or {}).get(_COMMAND) or safe_command(job.entrypoint.split()),
            }
            for job in _jobs(client)
        ]
        report.show(columns([list(rows[0]), *(list(row.values()) for row in rows)]) if rows else "There are no jobs.")
    return report.exit_code


def _follow(client: JobSubmissionClient, name: str, report: Report) -> int:
    async def show() -> None:
        unfinished = ""
        async for text in client.tail_job_logs(name):
            lines, _, unfinished = (unfinished + text).rpartition("\n")
            if lines:
                report.show(lines)

    try:
        asyncio.run(show())
    except KeyboardInterrupt:
        report.show(f"The job goes on. To end it: tpu-ray cancel {name}")
        raise
    job = client.get_job_info(name)
    if not job.status.is_terminal():
        raise InputError(f"The connection was lost, and the job goes on: tpu-ray logs --follow {name}")
    report.show(f"{name} has {job.status.value.lower()}" + f": {job.message}" * (job.driver_exit_code is None))
    return _EXIT_CODES[job.status]


def show_logs(name: str | None, address: str | None, follow: bool) -> int:
    exit_code = FINE
    with reported(False) as report, _client(address) as client:
        found = str(_find(client, name).submission_id)
        if follow:
            exit_code = _follow(client, found, report)
        else:
            report.show(client.get_job_logs(found).rstrip("\n"))
    return report.exit_code or exit_code


def cancel_job(name: str, address: str | None) -> int:
    with reported(False) as report, _client(address) as client:
        if not _find(client, name).status.is_terminal():
            client.stop_job(name)
            report.show(f"{name} has been told to save and stop")
        while not (status := client.get_job_status(name)).is_terminal():
            time.sleep(0.5)
        report.show(f"{name} has {status.value.lower()}")
    return report.exit_code
