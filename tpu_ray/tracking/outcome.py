"""How a command ends: its status, its message and its exit code."""

import logging
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import NoReturn

from tpu_ray.core.errors import Cause, Diagnosis, GangError, InputError
from tpu_ray.diagnosis.storage import diagnose_storage_exception
from tpu_ray.tracking.terminal import Terminal

FINE, DIAGNOSED, BAD_INPUT, INTERRUPTED = 0, 1, 2, 130
_LAST_WRITES_S = 5


@dataclass
class Outcome:
    """How a command has ended."""

    exit_code: int = FINE
    findings: list[Diagnosis] = field(default_factory=list)
    message: str = ""

    @property
    def status(self) -> str:
        return {FINE: "finished", INTERRUPTED: "interrupted"}.get(self.exit_code, "failed")


@contextmanager
def caught(terminal: Terminal) -> Iterator[Outcome]:
    """Turns whatever ends the block into an outcome, and shows it."""
    outcome = Outcome()
    try:
        yield outcome
        return
    except InputError as error:
        outcome.exit_code, outcome.message = BAD_INPUT, f"Error: {error}"
    except GangError as error:
        outcome.exit_code, outcome.findings, outcome.message = DIAGNOSED, error.findings, str(error)
    except KeyboardInterrupt:
        outcome.exit_code, outcome.message = INTERRUPTED, "Interrupted."
    except Exception as error:
        summary = f"the driver raised {type(error).__name__}: {error}"
        fix = "Look at the end of this traceback."
        finding = Diagnosis(Cause.UNKNOWN, summary, fix, evidence=traceback.format_exc())
        if storage := diagnose_storage_exception(finding.evidence, summary):
            logging.getLogger("tpu_ray").info("%s", finding.evidence)
            finding = replace(storage, evidence="")
        outcome.exit_code, outcome.findings, outcome.message = DIAGNOSED, [finding], str(finding)
    logging.getLogger("tpu_ray").info("%s", outcome.message)
    terminal.fail(outcome.message)


def fail_and_exit(terminal: Terminal, diagnosis: Diagnosis, conclude: Callable[[Outcome], None]) -> NoReturn:
    """Ends a command from another thread, when the main one may be stuck in Ray for good."""
    try:
        with caught(terminal) as outcome:
            raise GangError(diagnosis)
        conclude(outcome)
        terminal.writes.drain(_LAST_WRITES_S)
        sys.stdout.flush()
    finally:
        os._exit(DIAGNOSED)


class _ToTerminal(logging.Handler):
    """Shows logged warnings on the terminal."""

    def __init__(self, terminal: Terminal) -> None:
        super().__init__(logging.WARNING)
        self._terminal = terminal

    def emit(self, record: logging.LogRecord) -> None:
        self._terminal.warn(record.getMessage())


@contextmanager
def warnings_shown(terminal: Terminal, *loggers: str) -> Iterator[None]:
    handler = _ToTerminal(terminal)
    for name in loggers:
        logging.getLogger(name).addHandler(handler)
    try:
        yield
    finally:
        for name in loggers:
            logging.getLogger(name).removeHandler(handler)
