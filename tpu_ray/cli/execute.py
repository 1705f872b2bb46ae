"""tpu-ray exec."""

import json
import logging
import os
import sys
from dataclasses import dataclass, replace
from datetime import datetime
from functools import partial
from pathlib import Path

from tpu_ray import frameworks
from tpu_ray.cli.fetch import KEPT_FILE
from tpu_ray.cli.options import SliceOptions
from tpu_ray.cli.scripts.bundle import Bundle, bundle_program, parse_program
from tpu_ray.cli.scripts.execution import Execution
from tpu_ray.core.errors import InputError
from tpu_ray.core.redaction import secrets_in_arguments
from tpu_ray.host.probes.chips import safe_command
from tpu_ray.session import Session
from tpu_ray.tracking.mlflow.uri import check_tracking_uri
from tpu_ray.tracking.observer import Shown
from tpu_ray.tracking.outcome import Outcome, caught, warnings_shown
from tpu_ray.tracking.ray_job import ray_job_warnings, records_folder
from tpu_ray.tracking.run_folder import RunFolder
from tpu_ray.tracking.terminal import Terminal

_log = logging.getLogger("tpu_ray")


@dataclass(frozen=True)
class ScriptOptions:
    """The options that only `exec` has."""

    working_dir: Path | None
    max_restarts: int
    run_dir: Path | None
    verbose: bool
    tracking_uri: str | None
    experiment: str | None
    run_name: str | None
    launch: bool


def _choose_framework(given: str | None, bundle: Bundle) -> tuple[str, str]:
    """With what the user is to be told."""
    launches = bundle.program.launch
    framework, deciding = frameworks.imported_in({"torch_xla"} if launches else bundle.imports)
    if launches and given not in (None, framework):
        raise InputError(f"--launch is for {framework}. With {given}, one process has all of a host's chips.")
    why = f"the script imports {deciding}" if deciding else "the script imports no framework that is known"
    note = f"Running with {framework}, " + (
        "once for each chip." if launches else f"since {why}. --framework chooses another."
    )
    return (given, "") if given else (framework, note)


def run_script(options: SliceOptions, words: list[str], own: ScriptOptions) -> int:
    terminal, tracking_uri, run_dir = Terminal(), own.tracking_uri, own.run_dir
    with caught(terminal) as refusal:
        spec = replace(options.spec(), secrets=tuple(secrets_in_arguments(words)))
        bundle = bundle_program(replace(parse_program(words), launch=own.launch), own.working_dir)
        framework, choice = _choose_framework(spec.framework, bundle)
        spec = replace(spec, framework=framework, for_script=True)
        check_tracking_uri(tracking_uri)
        folder = RunFolder(run_dir or records_folder() / datetime.now().strftime("outputs/%Y-%m-%d/%H-%M-%S-%f"))
    if refusal.exit_code:
        return refusal.exit_code
    if bundle.program.form == "-c":
        sys.path.append(os.getcwd())  # Its modules then travel as any gang's local modules do.

    shown: Shown = "everything" if own.verbose else "without noise"
    params = {"command": safe_command(words)}
    session = Session(terminal, folder, spec, options.cluster, source="tpu-ray exec", params=params, shown=shown)
    name = own.run_name or ("-c" if bundle.program.form == "-c" else bundle.program.target)
    track = partial(session.track, tracking_uri=tracking_uri, experiment=own.experiment or "tpu_ray", run_name=name)

    def conclude(outcome: Outcome) -> None:
        session.end(outcome)
        if outcome.exit_code:
            terminal.fail(f"Log: {folder.path / 'run.log'}")

    with terminal.writes.in_background(), warnings_shown(terminal, "tpu_ray"), session.running(conclude) as outcome:
        for line in filter(None, [choice, bundle.note]):
            _log.info("%s", line)
            terminal.remark(line)
        for warning in ray_job_warnings(folder.path, None, saves=True):
            terminal.warn(warning)
        if tracking_uri or own.experiment or own.run_name:
            track()
        execution = Execution(session.gang, bundle, own.max_restarts, track, session.interrupts)
        session.observer.listeners.update(report=execution.on_report, script_params=execution.on_params)
        try:
            execution.run()
        finally:
            session.record.summary |= {"steps": execution.furthest_step, "restarts": execution.recovery.restarts}
            if session.gang.holds_slice and (kept := execution.collect_files(folder.path / "files")):
                folder.write_text(KEPT_FILE, json.dumps({"version": 1, "hosts": kept}))
    return outcome.exit_code
