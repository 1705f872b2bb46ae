"""What the commands that take --json have in common."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from tpu_ray.core.errors import Diagnosis, findings_json
from tpu_ray.core.redaction import redact_tree
from tpu_ray.tracking.outcome import BAD_INPUT, FINE, Outcome, caught, fail_and_exit
from tpu_ray.tracking.terminal import Terminal


class Report:
    """Gathers a command's fields and findings, and shows them as text or as JSON."""

    def __init__(self, as_json: bool) -> None:
        # With --json, standard output is the object's alone.
        self.terminal = Terminal(sys.stderr if as_json else sys.stdout)
        self.fields: dict[str, Any] = {}
        self.findings: list[Diagnosis] = []
        self.exit_code = FINE
        self._as_json = as_json

    def show(self, text: str) -> None:
        if not self._as_json:
            self.terminal.say(text)

    def conclude(self, outcome: Outcome) -> None:
        self.exit_code = outcome.exit_code
        if self._as_json and outcome.exit_code != BAD_INPUT:
            findings = [*outcome.findings, *(found for found in self.findings if found not in outcome.findings)]
            print(json.dumps({**redact_tree(self.fields), **findings_json(findings)}, indent=2))

    def fail_and_exit(self, diagnosis: Diagnosis) -> NoReturn:
        fail_and_exit(self.terminal, diagnosis, self.conclude)


@contextmanager
def reported(as_json: bool) -> Iterator[Report]:
    """However the block ends, the report has its exit code afterwards, and its JSON is printed."""
    report = Report(as_json)
    with caught(report.terminal) as outcome:
        yield report
    report.conclude(outcome)
