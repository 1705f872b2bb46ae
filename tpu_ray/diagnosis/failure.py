"""Which of the hosts that have failed is the cause, and which have only secondary errors."""

import re
import signal
from dataclasses import replace

from tpu_ray.core.errors import Cause, Diagnosis
from tpu_ray.core.messages import Exited, HostFailure, Raised, Unreachable
from tpu_ray.core.redaction import redact
from tpu_ray.core.tracebacks import condensed
from tpu_ray.diagnosis.signatures import judge_exception, recognise
from tpu_ray.diagnosis.storage import diagnose_storage_exception

_MAX_EVIDENCE = 6000
_MAX_MESSAGE = 300
ON_PURPOSE = ("SystemExit", "KeyboardInterrupt")
_MAY_PASS = re.compile(r"\b(?:UNAVAILABLE|ABORTED|DEADLINE_EXCEEDED):")
_SEEN_FROM_OUTSIDE = (Cause.HOST_MISSING, Cause.HOST_STALLED, Cause.HOST_LOST, Cause.PROGRAM_MISMATCH)


def diagnose_failure(rank: int, failure: HostFailure, call: str) -> Diagnosis:
    match failure:
        case Raised():
            diagnosis = _raised(failure, call)
        case Exited():
            diagnosis = _exited(failure)
        case Unreachable():
            diagnosis = _unreachable(failure)
    # These errors come from a host that waited, and only tpu_ray's own can say whom it waited for.
    is_peer = not isinstance(failure, Unreachable) and diagnosis.cause in _SEEN_FROM_OUTSIDE
    return replace(diagnosis, hosts=diagnosis.hosts if is_peer else [rank], evidence=_shortened(diagnosis.evidence))


def first_causes(findings: list[Diagnosis]) -> list[Diagnosis]:
    """From one finding a host, in order of arrival: equal ones merged, and secondary ones only if all are."""
    groups: dict[tuple[Cause, str], list[Diagnosis]] = {}
    for finding in findings:
        wording = "" if finding.cause is Cause.PEER_FAILED else finding.summary
        groups.setdefault((finding.cause, wording), []).append(finding)
    merged = [
        replace(group[0], hosts=sorted({rank for f in group for rank in f.hosts})) if len(group) > 1 else group[0]
        for group in groups.values()
    ]
    causes = [finding for finding in merged if finding.cause is not Cause.PEER_FAILED]
    return causes or merged


def _shortened(text: str) -> str:
    half, text = _MAX_EVIDENCE // 2, text if len(text) <= _MAX_EVIDENCE else condensed(text)
    return text if len(text) <= _MAX_EVIDENCE else f"{text[:half]}\n[...]\n{text[-half:]}"


def _raised(raised: Raised, call: str) -> Diagnosis:
    if raised.diagnosis:
        return raised.diagnosis
    if (known := recognise(raised.traceback)) and known.cause is not Cause.STORAGE_ERROR:
        return replace(known, evidence=raised.traceback)
    summary = f"{call} raised {redact(raised.message).splitlines()[0][:_MAX_MESSAGE]}"
    if storage := diagnose_storage_exception(raised.traceback, summary):
        return storage
    judged = None if raised.message.startswith(ON_PURPOSE) else judge_exception(raised.traceback)
    if judged and judged.cause not in (Cause.USER_ERROR, Cause.STORAGE_ERROR):
        is_permanent = not _MAY_PASS.search(raised.message)
        return replace(judged, summary=summary, evidence=raised.traceback, permanent=is_permanent)
    if raised.message.startswith("ModuleNotFoundError"):
        fix = "Install the module on every host, name it in the job's runtime_env, or put it beside your script."
    else:
        fix = "Correct the code at the end of this traceback."
    return Diagnosis(Cause.USER_ERROR, summary, fix, evidence=raised.traceback)


def _exited(exited: Exited) -> Diagnosis:
    if exited.out_of_memory:
        return _out_of_memory("the kernel killed the runtime for lack of host memory", exited.last_output)
    # A process that was killed from outside wrote nothing about it, so its last output is no evidence.
    from_outside = -exited.code in (signal.SIGKILL, signal.SIGTERM)
    known = None if from_outside else recognise(exited.last_output)
    if known and known.cause is not Cause.HOST_CRASHED:
        return replace(known, evidence=exited.last_output)
    if -exited.code == signal.SIGTERM:
        return Diagnosis(
            Cause.PREEMPTED,
            "the runtime was ended by SIGTERM",
            "Start it again. The pipeline does so by itself, and so does `tpu-ray exec --max-restarts 3`.",
            evidence=exited.last_output,
            alternatives=[Cause.HOST_CRASHED],
        )
    how = f"exited with status {exited.code}" if exited.code >= 0 else f"was killed by {_signal_name(-exited.code)}"
    return Diagnosis(
        Cause.HOST_CRASHED,
        f"the runtime {how}",
        "Start it again with gang.restart(). If it recurs, read that host's last output and `sudo dmesg | tail`.",
        evidence=exited.last_output,
        alternatives=known.alternatives if known else [],
    )


def _out_of_memory(summary: str, evidence: str) -> Diagnosis:
    fix = "Hold less data in the host's RAM, or raise its container's memory limit. `tpu-ray memory` shows it."
    return Diagnosis(Cause.HOST_MEMORY_EXHAUSTED, summary, fix, evidence=evidence)


def _signal_name(number: int) -> str:
    return signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"


def _unreachable(lost: Unreachable) -> Diagnosis:
    fix = "See whether its VM is up with `tpu-ray status`, and reserve a slice again. The pipeline does so by itself."
    if lost.preempted:
        return Diagnosis(Cause.PREEMPTED, "the host was preempted", fix, evidence=lost.reason)
    if not lost.node_answers:
        summary = "the host's Ray node no longer answers"
        return Diagnosis(Cause.HOST_LOST, summary, fix, [], lost.reason, [Cause.PREEMPTED, Cause.NETWORK_BLOCKED])
    # Ray lists running out of memory among its guesses for every dead worker, so only its own kill counts.
    if "running low on memory" in lost.reason:
        return _out_of_memory("Ray killed the actor for lack of host memory", lost.reason)
    fix = "Start it again with gang.restart(). The actor's log is in the Ray dashboard."
    return Diagnosis(Cause.HOST_CRASHED, "the host's actor is gone, though its node is up", fix, evidence=lost.reason)
