"""What the driver can ask of a host. Each step answers in one line, and is safe to repeat."""

from __future__ import annotations

import hashlib
import json
import os
import secrets
import shutil
import subprocess
import sys
import traceback
import zipfile
from contextlib import suppress
from typing import Any

from . import environment, node, processes
from .home import PLAN, PLAN_VERSION, ROOT, TOKEN, StepError, cluster_address, saved_plan
from .lock import locked

REPLY_MARK = "tpu-ray-reply "
KEPT_PAYLOAD = "up.zip"
_PAYLOAD = ROOT / KEPT_PAYLOAD


def _read(name: str) -> dict[str, Any]:
    with zipfile.ZipFile(_PAYLOAD) as payload:
        return dict(json.loads(payload.read(name)))


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def _live_cluster() -> str | None:
    """The address of the cluster that this host is in, unless its head is dead."""
    earlier = saved_plan()
    if any(processes.is_running(name, earlier.get("cluster")) for name in ("gcs_server", "raylet")):
        with suppress(StepError):
            node.own_address(earlier)
            return cluster_address()
    return None


def prepare() -> dict[str, Any]:
    """Changes nothing that a running job uses."""
    if foreign := processes.foreign_raylets():
        raise StepError(
            "runs a Ray that `tpu-ray up` did not start, and two would both offer the chips",
            "Use that cluster (docs/shared_clusters.md), or have its owner stop it.",
            f"raylet, process {foreign[0]}",
            "slice_busy",
        )
    environment.find_uv()
    shutil.rmtree(ROOT / "wheels", ignore_errors=True)
    with zipfile.ZipFile(_PAYLOAD) as payload:
        payload.extractall(ROOT, [name for name in payload.namelist() if name.startswith("wheels/")])
    return {"cluster": _live_cluster()}


def plan() -> dict[str, Any]:
    """The head decides for all, so that no two hosts resolve a version differently."""
    request, earlier = _read("request.json"), saved_plan()
    python = environment.choose_python(request["python"], earlier.get("python", ""))
    asked = _digest([python, request])
    lock = earlier["lock"] if earlier.get("asked") == asked else environment.resolve(request, earlier.get("lock", ""))
    new = {"version": PLAN_VERSION, "framework": request["framework"], "python": python, "asked": asked, "lock": lock}
    new["fingerprint"] = _digest([python, lock, request["wheels"]])
    leads, joined = (processes.is_running(name, earlier.get("cluster")) for name in ("gcs_server", "raylet"))
    holders: list[str] | None = []
    if leads and joined and TOKEN.exists() and environment.is_installed(new) and _same_environment(new, earlier):
        new.update(cluster=earlier["cluster"], head=earlier["head"])
    else:
        if not leads:
            node.require_free_ports()
        if _live_cluster():
            holders = None  # Unknown: a Ray that is slow to answer may well run a job.
            with suppress(StepError):
                holders = [holder for live in node.wait_for_nodes(earlier, 0)["slices"] for holder in live["held_by"]]
        new.update(cluster=secrets.token_hex(6), head=node.address_for_peers())
    token = TOKEN.read_text() if TOKEN.exists() else ""
    return {"plan": new, "token": token or secrets.token_hex(32), "would_end": holders}


def _same_environment(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return all(one[key] == other[key] for key in ("framework", "fingerprint"))


def install() -> dict[str, Any]:
    decided = _read("decided.json")
    new = decided["plan"]
    outdated = not environment.is_installed(new)
    if outdated or not processes.is_running("raylet", new["cluster"]):
        processes.stop()
    for path, text in ((TOKEN, decided["token"]), (PLAN, json.dumps(new))):
        draft = path.with_suffix(".draft")
        draft.touch(mode=0o600)
        draft.write_text(text)
        draft.replace(path)
    if outdated:
        environment.install(new)
    node.write_activate(new)
    return {"changed": outdated}


def _start(address: str, head: bool) -> dict[str, Any]:
    stopped = not processes.is_running("raylet", saved_plan()["cluster"])
    if stopped:
        node.start(saved_plan(), address, head)
    return {"changed": stopped, "address": address}


def lead() -> dict[str, Any]:
    return _start(saved_plan()["head"], head=True)


def join() -> dict[str, Any]:
    return _start(node.own_address(saved_plan()), head=False)


def wait() -> dict[str, Any]:
    return node.wait_for_nodes(saved_plan(), _read("decided.json")["hosts"])


def doctor(slice_name: str, num_slices: str) -> dict[str, Any]:
    current = saved_plan()
    options = ["--slice", slice_name, "--framework", current["framework"], f"--cluster={cluster_address()}"]
    options += ["--num-slices", num_slices]
    command = [str(environment.folder_of(current) / "bin" / "tpu-ray"), "doctor", "--json", *options]
    done = subprocess.run(command, cwd=ROOT, env=node.variables(current), capture_output=True, errors="replace")
    try:
        return dict(json.loads(done.stdout))
    except ValueError:
        raise StepError("the doctor gave no report", "Look at its message.", done.stderr, "unknown") from None


def down() -> dict[str, Any]:
    changed = processes.stop() or PLAN.exists()
    node.remove_logs()
    shutil.rmtree(ROOT)
    return {"changed": changed}


_STEPS: dict[str, Any] = {step.__name__: step for step in (prepare, plan, install, lead, join, wait, doctor, down)}


def main() -> None:
    try:
        with locked(end_holder=sys.argv[1] == "down"):
            with suppress(FileNotFoundError):  # An earlier try at this step has moved it.
                os.replace(sys.argv[0], _PAYLOAD)
            reply = _STEPS[sys.argv[1]](*sys.argv[2:])
    except StepError as failure:
        reply = {"failure": failure.fields}
    except Exception as error:
        fix = "Look at the end of this traceback."
        reply = {"failure": StepError(f"raised {type(error).__name__}", fix, traceback.format_exc(), "unknown").fields}
    sys.stdout.write(f"\n{REPLY_MARK}{json.dumps({**reply, 'reached_at': node.reached_at()})}\n")
