"""A gang's events, shown on a terminal and kept in a run folder."""

import json
import logging
import time
from collections.abc import Callable
from typing import Any, Literal

from tpu_ray.core.errors import Diagnosis
from tpu_ray.gang.observer import Observer, marked, worth_showing
from tpu_ray.slices.layout import shown_axes
from tpu_ray.tracking.run_folder import RunFolder
from tpu_ray.tracking.terminal import Terminal

_log = logging.getLogger("tpu_ray")
_MAX_WARNINGS_KEPT = 100
# A tag that is too long is cut, and would no longer be JSON.
_TAG_EVIDENCE, _TAG_HOSTS = 2000, 64

Shown = Literal["nothing", "without noise", "everything"]


class TerminalObserver(Observer):
    """The `Observer` of a command."""

    def __init__(self, terminal: Terminal, folder: RunFolder | None = None, shown: Shown = "nothing") -> None:
        """`shown` is how much of the hosts' output the terminal gets. The folder's log gets all."""
        self.terminal = terminal
        self.warnings: list[Diagnosis] = []
        self.listeners: dict[str, Callable[..., None]] = {}
        """By event: called with its fields, after it has been recorded."""
        self._folder = folder
        self._shown = shown

    def status(self, text: str) -> None:
        _log.info("%s", text)
        self.terminal.say(text)

    def warning(self, diagnosis: Diagnosis) -> None:
        _log.info("Warning: %s", diagnosis)
        if len(self.warnings) < _MAX_WARNINGS_KEPT:
            self.warnings.append(diagnosis)
        self.event("warning", diagnosis=diagnosis.to_json())
        self.terminal.warn(str(diagnosis))

    def output(self, lines: list[tuple[list[int], str]]) -> None:
        if self._folder:
            self._folder.log("\n".join(marked(ranks, line) for ranks, line in lines))
        if self._shown != "nothing":
            shown = [marked(*line) for line in lines] if self._shown == "everything" else worth_showing(lines)
            if shown:
                self.terminal.say("\n".join(shown))
                self.terminal.writes.drain()
        if self._folder:  # A flood is to wait, or be dropped, where there is a limit to its size.
            self._folder.writes.drain()

    def event(self, name: str, **fields: Any) -> None:
        if self._folder and name not in ("report", "code", "script_params"):
            self._record(self._folder, name, fields)
        if listener := self.listeners.get(name):
            listener(**fields)

    @staticmethod
    def _record(folder: RunFolder, name: str, fields: dict[str, Any]) -> None:
        if name == "preflight":
            _log.info("Variables by host:\n%s", fields["variables"])
            folder.write_text("variables.txt", fields["all_variables"] + "\n")
            fields = {"artifacts": ["variables.txt"]}
        elif name == "layout":
            folder.write_text("layout.txt", fields["table"] + "\n")
            fields = {"axes": fields["axes"], "tags": {"mesh": shown_axes(fields["axes"])}, "artifacts": ["layout.txt"]}
        elif name == "restart":
            found = fields["diagnosis"]
            _log.info("Evidence for restart %s:\n%s", fields["number"], found["evidence"])
            # By time, since a resumed run counts its restarts anew.
            tag = f"restart.{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}.{fields['number']}"
            brief = {"evidence": found["evidence"][-_TAG_EVIDENCE:], "hosts": found["hosts"][:_TAG_HOSTS]}
            fields = {**fields, "tags": {tag: json.dumps({**found, **brief, "host_count": len(found["hosts"])})}}
        folder.emit(name, **fields)
