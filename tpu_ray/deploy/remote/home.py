"""The one folder that holds all that `up` puts on a host."""

from __future__ import annotations

import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

FOLDER = ".tpu-ray"
ROOT = Path(os.path.expanduser("~"), FOLDER)
TOKEN = ROOT / "token"
PLAN = ROOT / "plan.json"
PLAN_VERSION = 1
GCS_PORT = 6379
# Hosts share gcloud's output, and only short writes to a pipe stay whole.
_MAX_EVIDENCE = 1200


class StepError(Exception):
    """A step on a host has failed, for a reason that the user can be told."""

    def __init__(self, summary: str, fix: str, evidence: str = "", cause: str = "bad_environment") -> None:
        super().__init__(summary)
        self.fields = {"cause": cause, "summary": summary, "fix": fix, "evidence": evidence[-_MAX_EVIDENCE:]}


def saved_plan() -> dict[str, Any]:
    """What the last `up` did here. Empty if there was none."""
    try:
        plan: dict[str, Any] = json.loads(PLAN.read_text())
    except (OSError, ValueError):
        return {}
    return plan if plan.get("version") == PLAN_VERSION else {}


def cluster_address() -> str | None:
    plan = saved_plan()
    return f"{plan['head']}:{GCS_PORT}" if plan else None


def client_variables() -> dict[str, str]:
    return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(TOKEN)}


def run(command: list[Any], summary: str, fix: str, env: dict[str, str] | None = None) -> str:
    """Its output. A file takes that, since a daemon would hold a pipe open."""
    with tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as output:
        try:
            status = subprocess.call(
                command,
                cwd=ROOT,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        except OSError as error:
            raise StepError(summary, fix, str(error)) from None
        output.seek(0)
        if status:
            raise StepError(summary, fix, output.read().strip())
        return output.read()
