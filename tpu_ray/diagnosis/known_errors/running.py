"""Errors from a job that has started: memory, programs, checkpoints and chips."""

from tpu_ray.core.errors import Cause
from tpu_ray.diagnosis.known_errors.signature import Role, Signature

_EXHAUSTED = "{RESOURCE_EXHAUSTED|Resource exhausted|ResourceExhaustedError}:"
_CHECKPOINT_FILE = "{.orbax-checkpoint-tmp|ocdbt.process_|manifest.ocdbt|.distcp|array_metadatas}"

SIGNATURES = (
    Signature(
        Cause.HBM_EXHAUSTED,
        Role.CAUSE,
        "The program doesn't fit in a chip's memory.",
        [
            "Ran out of memory {in memory space hbm|on HBM}",
            "{Exceeded hbm capacity|exceeds available HBM|CompileTimeHbmOom}",
            "Attempting to {allocate|reserve} ... That was not possible",
            f"{_EXHAUSTED} ... {{Error allocating device buffer|Error loading program}}",
            f"{_EXHAUSTED} ... {{space=hbm|of hbm|in hbm|_HBM0|Failed to allocate request for}}",
            "Runtime{Buffer|Program}AllocationFailure",
            "Allocation (size= ... would exceed memory ... space=hbm",
        ],
    ),
    Signature(
        Cause.HBM_EXHAUSTED,
        Role.CAUSE,
        "One operation doesn't fit in the chip's on-core memory (VMEM or SMEM).",
        [
            "Ran out of memory in memory space {vmem|smem|cmem|sflag}",
            "{CompileTimeScopedVmemOom|exceeded scoped vmem limit}",
            "would exceed memory ... space={vmem|smem}",
        ],
        fix="Use smaller blocks in that kernel, or raise its limit: "
        "`export LIBTPU_INIT_ARGS=--xla_tpu_scoped_vmem_limit_kib=65536`.",
    ),
    Signature(
        Cause.HBM_EXHAUSTED,
        Role.SYMPTOM,
        "XLA could not allocate a buffer.",
        [
            "{RESOURCE_EXHAUSTED|Resource exhausted}: {Out of memory while trying|OOM when allocating|XLA:TPU compile}",
            "Allocation (size= ... would exceed memory",
        ],
        alternatives=(Cause.HOST_MEMORY_EXHAUSTED,),
    ),
    Signature(
        Cause.HOST_MEMORY_EXHAUSTED,
        Role.CAUSE,
        "The host ran out of RAM. This is not the chips' memory.",
        [
            "killed due to {the node running low on memory|memory pressure}",
            "{ray.exceptions.OutOfMemoryError|RayOutOfMemoryError|ray.exceptions.ObjectStoreFullError}",
            "{Out of memory: Kill|Memory cgroup out of memory|invoked oom-killer|oom-kill:constraint}",
            "{Reason:|reason=|status:} OOMKilled",
            "{was OOM killed|was OOMKilled|OOMKilled: true|OOMKilled (exit|oom-kill event|oom_kill event}",
            "OOMKilled$",
            "The node was low on resource: memory",
            "^MemoryError",
            "{_ArrayMemoryError|ArrowMemoryError|RayTaskError(MemoryError)}",
            "{instance of|what():|Error:} std::bad_alloc",
            "[Errno 12] Cannot allocate memory",
            "DefaultCPUAllocator: {can't allocate memory|not enough memory}",
            "{RESOURCE_EXHAUSTED|INTERNAL}: ... Out of memory allocating ... bytes",
            "Ran out of memory in memory space host",
            "{insufficient|out of} shared memory",
            "session crashed after using all available RAM",
            "tried to allocate more memory than is available",
        ],
    ),
    Signature(
        Cause.HOST_MEMORY_EXHAUSTED,
        Role.DEATH,
        "A process was ended by SIGKILL. Most often the kernel did that, for lack of RAM.",
        [
            "^Killed$",
            "Killed {python|/usr/bin/python}",
            "{terminated with signal|died with <Signals.|killed by signal|was killed by} SIGKILL",
            "is killed by signal: Killed",
            "{exit code|exit code:|exit status|exitcode:} {137|-9}",
        ],
        fix="Run `sudo dmesg -T | grep -i 'out of memory'` on the host. If it names the process, use less RAM.",
        alternatives=(Cause.HOST_CRASHED, Cause.PREEMPTED),
    ),
    Signature(
        Cause.PROGRAM_MISMATCH,
        Role.CAUSE,
        "The hosts launched different programs, or the same ones in another order.",
        [
            "unexpected {peer|leader} shows up in the launch group",
            "different launch id than the current group leader",
            "likely caused by {running different modules|inconsistent launch order|inconsistent HLO module}",
            "sync_global_devices name mismatch",
            "passed to device_put is not the same on each process",
            "Detected mismatch between collectives on ranks",
            "op.preamble.length <= op.nbytes",
            "Mismatching rendezvous tags",
        ],
        seen_by_peer=True,
    ),
    Signature(
        Cause.HOST_STALLED,
        Role.SYMPTOM,
        "Some hosts never reached a collective that the others are waiting in.",
        [
            "Megascale detects a hang ... {data input stall|not queuing programs}",
            "The following ranks have not joined the collective operation",
            "failed to pass monitoredBarrier",
            "Watchdog caught collective operation timeout",
        ],
        alternatives=(Cause.PROGRAM_MISMATCH, Cause.HOST_CRASHED),
        seen_by_peer=True,
    ),
    Signature(
        Cause.HOST_STALLED,
        Role.HINT,
        "The job stopped making progress.",
        [
            "Megascale {runtime |}detects a hang",
            "This thread has been waiting for ... and may be stuck",
            "Termination timeout for ... exceeded. Exiting to ensure a consistent program state",
        ],
        alternatives=(Cause.PROGRAM_MISMATCH, Cause.NETWORK_BLOCKED, Cause.HARDWARE_FAULT),
        seen_by_peer=True,
    ),
    Signature(
        Cause.NETWORK_BLOCKED,
        Role.CAUSE,
        "Traffic between slices isn't getting through.",
        [
            "hang that is likely caused by a networking issue",
        ],
        seen_by_peer=True,
    ),
    Signature(
        Cause.STORAGE_NOT_SHARED,
        Role.CAUSE,
        "A host can't see checkpoint files that another made. The folder is probably on each host's own disk.",
        [
            "NOT_FOUND: Error {writing|opening|reading} ... local file",
            "Timed out waiting for array_metadatas base directory creation",
            "Directory path mismatch in multi-process save",
            "Unable to set up cluster storage",
            "Check that all nodes in the cluster have read/write access",
            f"No such file or directory: ... {_CHECKPOINT_FILE}",
            f"Error: ... {_CHECKPOINT_FILE} ... {{No such file or directory|does not exist}}",
        ],
        alternatives=(Cause.USER_ERROR,),
    ),
    Signature(
        Cause.STORAGE_ERROR,
        Role.SYMPTOM,
        "A disk or mount is full or failing.",
        [
            "OSError: [Errno {28] No space left on device|122] Disk quota exceeded}",
            "OSError: [Errno {5] Input/output error|116] Stale file handle}",
        ],
    ),
    Signature(
        Cause.DIVERGED,
        Role.SYMPTOM,
        "The model's numbers are no longer finite.",
        ["FloatingPointError: invalid value ({nan|inf}) encountered in", "diverged: the {loss is|state after step}"],
    ),
    Signature(
        Cause.DATA_MISMATCH,
        Role.HINT,
        "The loader gave other data than it should have.",
        ["has got another batch than the first time", "but have loaded different data for them"],
    ),
    Signature(
        Cause.HARDWARE_FAULT,
        Role.CAUSE,
        "A chip, or a link between chips, reported a fault.",
        [
            "!!!! FATAL ERROR !!!!",
            "Received Error Interrupt! fatal: true",
            "TPU encountered a {Hardware|Network|Power}FatalError",
            "{hardware fatal error in the TPU|fatal error in the TPU network|fatal error in the TPU power}",
            "A fatal chip error happened",
            "{uncorrectable ECC error|uncorrectable HBM|HBM uncorrectable|HBM parity error}",
            "ICI link(s) has unexpectedly gone down",
            "{ICI link failure|ICI network faults from the slice|ICI link faults are not tolerated}",
            "compute.instances.hostError",
        ],
    ),
    Signature(
        Cause.HARDWARE_FAULT,
        Role.SYMPTOM,
        "The TPU runtime blames a chip or link somewhere in the slice.",
        [
            "likely caused by {bad TPU|an ICI error}",
            "SLICE_FAILURE_CHIP_DRIVER_ERROR",
            "Session is failing due to the following chips",
        ],
        alternatives=(Cause.PEER_FAILED,),
        seen_by_peer=True,
    ),
    Signature(
        Cause.UNKNOWN,
        Role.AFTERMATH,
        "A TPU core halted, and the log doesn't say why. A kernel that reads out of bounds does that too.",
        [
            "{Core halted unexpectedly|Accelerator device halted prematurely|RuntimeUnexpectedCoreHalt}",
            "Fatal error occurred during TPU execution",
            "Halt is unexpected, all pending programs will fail",
        ],
        alternatives=(Cause.PROGRAM_MISMATCH, Cause.HARDWARE_FAULT, Cause.USER_ERROR),
    ),
    Signature(
        Cause.HARDWARE_FAULT,
        Role.HINT,
        "The TPU runtime reported a fatal error. A faulty program can cause one too.",
        [
            "Program or fatal {TPU |}error occurred",
        ],
        alternatives=(Cause.PROGRAM_MISMATCH, Cause.PEER_FAILED),
    ),
)
