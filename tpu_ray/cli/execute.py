"""tpu-ray exec."""

import os
import sys
from dataclasses import replace
from datetime import datetime
from functools import partial
from pathlib import Path

from tpu_ray import frameworks
from tpu_ray.cli.options import SliceOptions
from tpu_ray.cli.scripts.bundle import bundle_program
from tpu_ray.cli.scripts.execution import Execution
from tpu_ray.core.errors import InputError
from tpu_ray.core.redaction import secrets_in_arguments
from tpu_ray.host.probes.chips import safe_command
from tpu_ray.runtime.script import Program
from tpu_ray.session import Session
from tpu_ray.tracking.mlflow.uri import check_tracking_uri
from tpu_ray.tracking.observer import Shown
from tpu_ray.tracking.outcome import Outcome, caught, warnings_shown
from tpu_ray.tracking.ray_job import records_folder
from tpu_ray.tracking.run_folder import RunFolder
from tpu_ray.tracking.terminal import Terminal


def _parse(words: list[str]) -> Program:
    match words:
        case ["-m" | "-c" as form, target, *arguments]:
            return Program("-m" if form == "-m" else "-c", target, tuple(arguments))
        case [script, *arguments] if not script.startswith("-"):
            return Program("file", script, tuple(arguments))
    raise InputError(f"{words[0].partition('=')[0]} is not an option here. Give a script, -m MODULE or -c CODE.")


def run_script(
    options: SliceOptions,
    words: list[str],
    tracking_uri: str | None,
    max_restarts: int,
    run_dir: Path | None,
    verbose: bool,
) -> int:
    terminal = Terminal()
    with caught(terminal) as refusal:
        spec = replace(options.spec(), secrets=tuple(secrets_in_arguments(words)))
        bundle = bundle_program(_parse(words))
        spec = replace(spec, framework=spec.framework or frameworks.imported_in(bundle.imports), for_script=True)
        check_tracking_uri(tracking_uri)
        folder = RunFolder(run_dir or records_folder() / datetime.now().strftime("outputs/%Y-%m-%d/%H-%M-%S-%f"))
    if refusal.exit_code:
        return refusal.exit_code
    if bundle.program.form == "-c":
        sys.path.append(os.getcwd())  # Its modules then travel as any gang's local modules do.

    shown: Shown = "everything" if verbose else "without noise"
    params = {"command": safe_command(words)}
    session = Session(terminal, folder, spec, options.cluster, source="tpu-ray exec", params=params, shown=shown)
    name = "-c" if bundle.program.form == "-c" else bundle.program.target
    track = partial(session.track, tracking_uri=tracking_uri, experiment="tpu_ray", run_name=name)

    def conclude(outcome: Outcome) -> None:
        session.end(outcome)
        if outcome.exit_code:
            terminal.fail(f"Log: {folder.path / 'run.log'}")

    with terminal.writes.in_background(), warnings_shown(terminal, "tpu_ray"), session.running(conclude) as outcome:
        if tracking_uri:
            track()
        execution = Execution(session.gang, bundle, max_restarts, track)
        session.observer.listeners["report"] = execution.on_report
        try:
            execution.run()
        finally:
            session.record.summary |= {"steps": execution.furthest_step, "restarts": execution.recovery.restarts}
            if session.gang.holds_slice:
                execution.collect_files(folder.path / "files")
    return outcome.exit_code
