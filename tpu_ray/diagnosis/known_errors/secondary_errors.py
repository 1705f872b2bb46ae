"""What healthy hosts print when another one fails, and what only looks like that."""

import re

from tpu_ray.core.errors import Cause
from tpu_ray.diagnosis.known_errors.fixes import FIXES
from tpu_ray.diagnosis.known_errors.signature import Role, Signature

_BROKEN = "{Connection reset|Connection closed|Socket closed|Broken pipe|Read error|Timed out|timeout}"
_SILENT = re.compile(r"task:(\d+) heartbeat timeout")
_LISTED = re.compile(r"(?:Timed out task names|timed out task names|sending heartbeats\)):((?:\s*/job:\S+)+)")


def _peer_fix(error: str) -> str:
    listed = _LISTED.search(error)
    tasks = sorted({int(task) for task in re.findall(r"task:(\d{1,9})", listed[1] if listed else "")})
    named = ", ".join(map(str, tasks[:8])) or "".join(_SILENT.findall(error)[:1])
    return f"Read the log of process {named} first, which did not answer. " * bool(named) + FIXES[Cause.PEER_FAILED]


def _secondary(summary: str, phrases: list[str], *alternatives: Cause) -> Signature:
    summary += " That usually follows the failure of another process, on this host or another."
    return Signature(Cause.PEER_FAILED, Role.SECONDARY, summary, phrases, _peer_fix, alternatives, seen_by_peer=True)


SIGNATURES = (
    _secondary(
        "A collective lost a peer.",
        [
            "Gloo {all-reduce|all-gather|all-to-all|reduce-scatter|collective permute|broadcast} failed",
            "Gloo {context initialization|connectFullMesh|ReduceScatter|AllReduce|AllGather} failed",
            f"gloo/transport/ ... {_BROKEN}",
            "gloo/transport/ ... {Socket unexpectedly closed|Connection refused|pair is closed}",
            "{gloo::IoException|This is typically caused by a remote worker}",
            "Connection closed by peer [",
            "Timed out waiting ... ms for {recv|send} operation to complete",
            "Application timeout caused pair closure",
            "{DistNetworkError|DistStoreError}: ... {Connection reset|Broken pipe|failed to recv|timeout}",
            "{TCPStore.cpp|[c10d]} ... {recvValue|sendBytes} failed",
            "Failed to meet rendezvous",
        ],
        Cause.HOST_CRASHED,
        Cause.HOST_STALLED,
        Cause.HOST_LOST,
    ),
    _secondary(
        "JAX's coordination service lost a process.",
        [
            "Terminating process because the {JAX distributed service|coordinator detected}",
            "JAX distributed service detected fatal errors",
            "CoordinationService/{PollForError|Heartbeat|ShutdownTask|Barrier|GetKeyValue|ReportErrorToTask|WatchJobState}",
            "{Polled an error from coordination service|Error polled from coordination service}",
            "Coordination {service |}agent {in error status|is set to ERROR|is in error state}",
            "{has been set to ERROR in coordination service|Error reported from /job:}",
            "{/job:jax_worker|Task} ... heartbeat timeout. This indicates",
            "/job:jax_worker ... heartbeat timeout",
            "{tasks are unhealthy|stopped sending heartbeats|The tasks have crashed}",
            "Failed to {send RPC to|disconnect from} coordination service",
            "Coordination service has stopped",
            "Use error polling to propagate the following error",
            "{WatchTasksAsync|WatchJobStateAsync} failed",
            "CoordinationService/WatchTasks",
            "{tried to connect with a different incarnation|Incarnation ID mismatch|wrong service incarnation}",
            # A bare 'Socket closed' could come from any client.
            "gRPC Socket closed ... grpc_status:14",
            "{Additional GRPC error information|^:UNKNOWN:Error received from peer} ... Socket closed",
            "RuntimeError: {Bad StatusOr access: |}UNAVAILABLE: ... {Socket closed|Connection reset by peer}",
            "RuntimeError: {Bad StatusOr access: |}UNAVAILABLE: failed to connect to all addresses",
        ],
        Cause.HOST_CRASHED,
        Cause.PREEMPTED,
        Cause.HOST_LOST,
    ),
    _secondary(
        "Another host never reached a barrier.",
        [
            "Barrier timed out",
            "Barrier failed {because|from a task error}",
            "Shutdown barrier {in coordination service |}{has failed|failed|timed out}",
            "GetKeyValue() timed out",
            "GetKeyValue timed out",
            "Timed out while waiting for async_ ... barrier",
            "{Timeout|Timed out} waiting {at|for} barrier",
            "TimeoutError: Timeout waiting for key",
        ],
        Cause.HOST_STALLED,
        Cause.HOST_CRASHED,
        Cause.STORAGE_NOT_SHARED,
    ),
    _secondary(
        "The TPU runtime stopped the slice after a failure somewhere in it.",
        [
            "{SLICE_FAILURE_|Detected slice failure|Slice health check failed}",
            "Lost connection to the SliceBuilder controller",
            "SliceBuilder controller {lost connection|missed|detected TPU slice error}",
            "SliceBuilder {detects hardware error|is fully stopped due to|detects software-injected}",
            "{Session master detected|Session is failing with the following status}",
            "Terminating the libtpu controller proc",
            "{Terminating the process|Aborting (w/ restart)|Aborting (w/o restart)} due to failed heartbeat",
            "{Some workers have halted with an unrecoverable error|Induced error triggered by}",
            "program continuator has halted unexpectedly",
        ],
        Cause.HOST_CRASHED,
        Cause.PREEMPTED,
        Cause.HARDWARE_FAULT,
    ),
    Signature(
        Cause.UNKNOWN,
        Role.HARMLESS,
        "JAX warns like this when process 0 has ended before this one, also after a healthy run.",
        ["Failed to retrieve preemption notice from coordination service"],
        fix="Nothing, if the job had finished. Otherwise read the log of process 0: `tpu-ray explain LOG...`.",
        alternatives=(Cause.PEER_FAILED,),
    ),
    Signature(
        Cause.UNKNOWN,
        Role.HARMLESS,
        "The compile cache could not be used. That is only a warning, and the job goes on.",
        ["Error {writing|reading} persistent compilation cache entry"],
        fix="To save the next run its compile, make the folder in `jax_compilation_cache_dir` readable and writable.",
    ),
    Signature(
        Cause.UNKNOWN,
        Role.HARMLESS,
        "Google's API client logs this about a cache that it does not need, and the job goes on.",
        ["file_cache is {unavailable when using|only supported with} oauth2client"],
        fix="Nothing. If the job failed, pass its whole log: `tpu-ray explain LOG...`.",
    ),
    Signature(
        Cause.UNKNOWN,
        Role.AFTERMATH,
        "vLLM's engine process failed. This is only the server's report of that.",
        ["{Engine core initialization failed|Engine process failed to start|EngineCore encountered an issue}"],
        fix="Pass the whole log, with the earlier lines that start with `(EngineCore`: `tpu-ray explain LOG...`.",
        alternatives=(Cause.PEER_FAILED,),
    ),
    Signature(
        Cause.UNKNOWN,
        Role.AFTERMATH,
        "A Ray task gave no result in time. It was slow, or it never started.",
        ["ray.exceptions.GetTimeoutError:"],
        fix="See whether it is pending with `ray status`, and read its worker's log.",
        alternatives=(Cause.HOST_STALLED, Cause.SLICE_BUSY, Cause.HOST_MISSING),
        seen_by_peer=True,
    ),
    Signature(
        Cause.UNKNOWN,
        Role.HARMLESS,
        "No known error is in this log, only a notice that healthy jobs print too.",
        [
            "tcmalloc: large alloc",
            "Transparent hugepages are not enabled",
            "Could not load dynamic library {libcu|libnv}",
            "Unable to register {cuDNN|cuFFT|cuBLAS} factory",
            "failed call to cuInit",
        ],
        fix=f"Nothing, if the job goes on. {FIXES[Cause.UNKNOWN]}",
        quotes_nothing=True,
    ),
)
