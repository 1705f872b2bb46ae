"""tpu-ray explain."""

import sys
from contextlib import nullcontext

from tpu_ray.cli.report import reported
from tpu_ray.core.errors import InputError
from tpu_ray.diagnosis.explain import explain


def explain_log(file: str, as_json: bool) -> int:
    with reported(as_json) as report:
        if file == "-" and sys.stdin.isatty():
            report.terminal.say("Paste the log, then press Ctrl-D.")
        try:
            with nullcontext(sys.stdin.buffer) if file == "-" else open(file, "rb") as stream:
                report.findings = explain(stream)
        except OSError as error:
            raise InputError(f"Can't read {file}: {error.strerror}.") from None
        report.show("\n\n".join(map(str, report.findings)))
    return report.exit_code
