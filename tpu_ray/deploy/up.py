"""The order of the steps, and what their replies mean."""

import shlex
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tpu_ray.core.errors import Cause, Diagnosis, GangError, InputError, Severity, first_error
from tpu_ray.core.redaction import remember
from tpu_ray.deploy.payload import Payload
from tpu_ray.deploy.remote.environment import versions_in
from tpu_ray.deploy.transport import Reply, Step, Transport, list_names

Say = Callable[[str], None]

_PREPARE = Step(("prepare",), sends_payload=True)
_PLAN = Step(("plan",), head_only=True)
_INSTALL = Step(("install",), sends_payload=True)
_LEAD = Step(("lead",), head_only=True)
_JOIN = Step(("join",))
_WAIT = Step(("wait",), head_only=True)
_DOWN = Step(("down",), sends_payload=True)


def _doctor(slice_name: str, num_slices: str) -> Step:
    return Step(("doctor", slice_name, num_slices), head_only=True)


UP_STEPS = {
    _PREPARE: "Copy this tpu_ray and the requirements to every host, and get uv there",
    _PLAN: "On the first host, choose the Python and every package's version",
    _INSTALL: "Copy that choice and Ray's token to every host, and install what has changed",
    _LEAD: "Start Ray's head, unless it is running",
    _JOIN: "Join the other hosts, unless they have joined",
    _WAIT: "Wait for every host of every slice",
    _doctor("SLICE", "COUNT"): "Run the doctor on the slices together, apart from those that a job has",
}
DOWN_STEPS = {_DOWN: "On every host, stop the Ray that `up` started, and remove what `up` made"}


def rehearsal(hosts: Transport, steps: dict[Step, str]) -> str:
    lines = []
    try:
        hosts.look_up()
    except (InputError, GangError) as error:
        reason = error.diagnosis.summary if isinstance(error, GangError) else str(error)
        lines = [f"# {line}" for line in ("The name is taken for one slice's:", *reason.splitlines())]
    for step, title in steps.items():
        lines += [f"# {title}", *map(shlex.join, hosts.commands(step))]
    return "\n".join(lines)


def _ask_head(hosts: Transport, step: Step) -> Reply:
    return hosts.ask(step)[hosts.names[0]]


def _changed(replies: dict[str, Reply]) -> list[str]:
    return [name for name, reply in replies.items() if reply["changed"]]


def _refuse_other_clusters(prepared: dict[str, Reply]) -> None:
    """The first host can only ask its own cluster about jobs."""
    own = next(iter(prepared.values()))["cluster"]
    if others := [name for name, reply in prepared.items() if reply["cluster"] not in (None, own)]:
        head = prepared[others[0]]["cluster"]
        summary = f"{list_names(others)}: in another running cluster (at {head}), which may have a job"
        fix = "Name that cluster's head first, or take those hosts `down`. --force ends their Ray now."
        raise GangError(Diagnosis(Cause.SLICE_BUSY, summary, fix))


def _refuse_to_end(holders: list[str] | None) -> None:
    if holders is None:
        summary = "the update must restart Ray, which is running but does not say whether it has a job"
        raise GangError(Diagnosis(Cause.SLICE_BUSY, summary, "Run this again later. --force restarts it now."))
    if holders:
        summary = f"the update must restart Ray, and the slice is held by {list_names(holders)}"
        raise GangError(Diagnosis(Cause.SLICE_BUSY, summary, "Run this again after that job. --force ends it now."))


def bring_up(hosts: Transport, payload: Payload, force: bool, say: Say) -> tuple[str, int]:
    """Gives the slices' type and number. Of several types, that of the head comes first."""
    hosts.connect()
    say(f"Preparing {list_names(hosts.names)}")
    prepared = hosts.ask(_PREPARE, bytes(payload))
    if not force:
        _refuse_other_clusters(prepared)
    decided = _ask_head(hosts, _PLAN)
    remember(decided["token"])
    if not force:
        _refuse_to_end(decided["would_end"])
    plan, versions = decided["plan"], versions_in(decided["plan"]["lock"])
    main = [
        f"{name} {versions[name]}"
        for name in ("ray", plan["framework"].replace("_", "-"), "libtpu")
        if name in versions
    ]
    say(f"Every host gets Python {plan['python']}, {', '.join(main)} and this tpu_ray")
    payload.add("decided.json", {"plan": plan, "token": decided["token"], "hosts": len(hosts.names)})
    installed = _changed(hosts.ask(_INSTALL, bytes(payload)))
    say(f"Installed on {list_names(installed)}" if installed else "Nothing to install")
    started = _changed(hosts.ask(_LEAD)) + _changed(joined := hosts.ask(_JOIN))
    say(f"Started Ray on {list_names(started)}" if started else "Ray was running, and is left alone")
    names = {reply["address"]: name for name, reply in joined.items()}
    slices = _whole_slices(_ask_head(hosts, _WAIT), names)
    groups = _alike(slices, head=next(iter(names)))
    for live in slices:
        if live["state"] != "free":
            say(f"The doctor is skipped, since {live['name'] if len(slices) > 1 else 'the slice'} is {live['detail']}")
    for group in groups:
        if free := [live for live in group if live["state"] == "free"]:
            _check_health(hosts, free, names, say)
    return groups[0][0]["type"], len(groups[0])


def _alike(slices: list[dict[str, Any]], head: str) -> list[list[dict[str, Any]]]:
    """Those that can be one gang."""
    groups = defaultdict(list)
    for live in sorted(slices, key=lambda live: head not in live["workers"]):
        groups[live["type"], live["topology"]].append(live)
    return list(groups.values())


def _whole_slices(found: Reply, names: dict[str, str]) -> list[dict[str, Any]]:
    """`names` holds the hosts by address."""
    slices: list[dict[str, Any]] = found["slices"]
    if gone := [name for address, name in names.items() if address not in found["addresses"]]:
        fix = "Allow all TCP ports between the hosts, look in ~/.tpu-ray/logs there, and run this again."
        raise GangError(
            Diagnosis(Cause.HOST_MISSING, f"{list_names(gone)}: Ray started, but is not in the cluster", fix)
        )
    if bare := [name for address, name in names.items() if not any(address in live["workers"] for live in slices)]:
        fix = "Give only TPU VMs. Ray needs their device files, and the metadata server to name their slice."
        raise GangError(Diagnosis(Cause.NO_TPU_DRIVER, f"{list_names(bare)}: Ray found no TPU slice there", fix))
    for live in slices:
        if live["state"] == "incomplete":
            which = f"{live['name']} ({live['type']})" if len(slices) > 1 else f"the {live['type']}"
            summary = f"{which} is incomplete: {live['detail']}"
            fix = "Give every host of the slice, each with a worker id of its own."
            raise GangError(Diagnosis(Cause.HOST_MISSING, summary, fix, evidence=_who_is_who(live, names)))
    return slices


def _who_is_who(live: dict[str, Any], names: dict[str, str], ranks: list[int] | None = None) -> str:
    workers = live["workers"].items()
    return list_names([f"host {rank} is {names.get(at, at)}" for at, rank in workers if ranks is None or rank in ranks])


def _check_health(hosts: Transport, free: list[dict[str, Any]], names: dict[str, str], say: Say) -> None:
    live, count = free[0], len(free)
    whole = f"The {count} {live['type']} slices are whole" if count > 1 else f"The {live['type']} is whole"
    say(f"{whole}. Running the doctor")
    report = _ask_head(hosts, _doctor(live["type"], str(count)))
    findings = []
    for fields in report["findings"]:
        typed = {"cause": Cause(fields["cause"]), "severity": Severity(fields["severity"]), "check": None}
        found = Diagnosis(**fields | typed)
        # With several slices, the doctor itself says which worker of which slice a host is.
        who = _who_is_who(live, names, found.hosts) if count == 1 else ""
        findings.append(replace(found, summary=f"{found.summary} ({who})") if who else found)
    for warning in (found for found in findings if found.severity is Severity.WARNING):
        say(f"Warning: {warning}")
    if error := first_error(findings):
        which = "the slices are" if count > 1 else "the slice is"
        say(f"Ray is up, but {which} not healthy. To look around: {hosts.login()}")
        raise GangError(error, findings)
    size = f"{count} slices, " * (count > 1) + f"{report['hosts']} hosts, {report['devices']} devices"
    say(f"Healthy: {size}" + " (emulated)" * report["emulated"])


def take_down(hosts: Transport, say: Say) -> None:
    hosts.connect()
    cleared = _changed(hosts.ask(_DOWN, bytes(Payload())))
    say(f"Stopped Ray and removed ~/.tpu-ray on {list_names(cleared)}." if cleared else "There was nothing to undo.")
    say("The VMs are still running.")
