"""tpu-ray exec."""

import os
import sys
from contextlib import closing
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import NoReturn

from tpu_ray import frameworks
from tpu_ray.cli.options import SliceOptions
from tpu_ray.cli.scripts.bundle import bundle_program
from tpu_ray.cli.scripts.execution import Execution
from tpu_ray.core.errors import Diagnosis, InputError
from tpu_ray.core.redaction import secrets_in_arguments
from tpu_ray.core.signals import Interrupts
from tpu_ray.deploy.connect import cluster_for
from tpu_ray.gang.controller import GangController
from tpu_ray.host.probes.chips import safe_command
from tpu_ray.runtime.script import Program
from tpu_ray.tracking.mlflow.tracker import Tracker
from tpu_ray.tracking.mlflow.uri import check_tracking_uri
from tpu_ray.tracking.observer import TerminalObserver
from tpu_ray.tracking.outcome import Outcome, caught, fail_and_exit, warnings_shown
from tpu_ray.tracking.ray_job import records_folder
from tpu_ray.tracking.record import RunRecord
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

    observer = TerminalObserver(terminal, folder, "everything" if verbose else "without noise")
    record = RunRecord(folder, observer, spec, {"command": safe_command(words)})
    interrupts = Interrupts()

    def track() -> None:
        if record.tracker is None:
            name = "-c" if bundle.program.form == "-c" else bundle.program.target
            record.track(Tracker(folder, tracking_uri=tracking_uri, experiment="tpu_ray", run_name=name))

    def conclude(outcome: Outcome) -> None:
        record.end(outcome, interrupts.received)
        if outcome.exit_code:
            terminal.fail(f"Log: {folder.path / 'run.log'}")

    def end_without_head(lost: Diagnosis) -> NoReturn:
        gang.abort(lost)
        fail_and_exit(terminal, lost, conclude)

    with (
        terminal.writes.in_background(),
        folder.writes.in_background(),
        folder.capture_logs(),
        warnings_shown(terminal, "tpu_ray"),
        interrupts.installed(record.abandon),
    ):
        with (
            caught(terminal) as outcome,
            cluster_for(options.cluster, spec.shape, observer.status),
            closing(GangController(spec, observer)) as gang,
        ):
            gang.on_head_lost = end_without_head
            if tracking_uri:
                track()
            gang.reserve()
            record.placed(gang.slices[0].shape, gang.slices[0].emulated)
            execution = Execution(gang, bundle, max_restarts, track)
            observer.listeners["report"] = execution.on_report
            try:
                execution.run()
            finally:
                record.summary |= {"steps": execution.furthest_step, "restarts": execution.recovery.restarts}
                if gang.holds_slice:
                    execution.collect_files(folder.path / "files")
        with interrupts.deferred(terminal.say):
            conclude(outcome)
    return outcome.exit_code
