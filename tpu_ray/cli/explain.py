"""tpu-ray explain."""

import sys
from pathlib import Path

from tpu_ray.cli.report import reported
from tpu_ray.core.errors import InputError
from tpu_ray.diagnosis.explain import explain


def explain_log(files: list[str], as_json: bool) -> int:
    with reported(as_json) as report:
        if "-" in files and sys.stdin.isatty():
            report.terminal.say("Paste the log, then press Ctrl-D.")
        try:
            report.findings = explain(*(sys.stdin.buffer if file == "-" else Path(file) for file in files))
        except OSError as error:
            raise InputError(f"Can't read {error.filename or 'the log'}: {error.strerror}.") from None
        report.show("\n\n".join(map(str, report.findings)))
    return report.exit_code
