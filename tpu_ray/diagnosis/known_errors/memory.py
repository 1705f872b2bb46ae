"""Errors from running out of memory, of each kind. Their fixes follow the sizes that the error gives."""

import math
import re

from tpu_ray.core.errors import Cause
from tpu_ray.diagnosis.known_errors.fixes import FIT_COMMAND, FIXES
from tpu_ray.diagnosis.known_errors.signature import Role, Signature

_EXHAUSTED = "{RESOURCE_EXHAUSTED|Resource exhausted|ResourceExhaustedError}:"
_SIZE = r"(\d+(?:\.\d+)?[BKMGT])"
_SMALLER_BLOCKS = "Use smaller blocks in that kernel"


def _sizes(pattern: str, error: str) -> list[float]:
    found = re.search(pattern.replace("SIZE", _SIZE).replace(" ", r"\s+"), error)
    return [float(own[:-1]) * 1024 ** "BKMGT".index(own[-1]) for own in found.groups()] if found else []


def _hbm_fix(error: str) -> str:
    used, arguments = _sizes("Used SIZE of SIZE hbm", error), _sizes("arguments SIZE", error)
    if used and arguments and arguments[0] > used[1]:
        return (
            "The program's arguments alone are too large, so a smaller batch will hardly help. Split the state over "
            f"more devices, as with `sharding=fsdp`, or take a larger slice. {FIT_COMMAND} says what fits."
        )
    if (free := _sizes("Attempting to (?:allocate|reserve) SIZE.*?There are SIZE free", error)) and free[0] < free[1]:
        return (
            "Enough is free, but not in one piece. Delete the arrays that are no longer needed before this step, "
            "donate the state to it, or lower `batch_size`."
        )
    if free or "Error allocating device buffer" in error:
        return (
            "Look for arrays that are kept on the chip, or that land whole on one chip, such as weights that are "
            f"loaded before they are sharded. {FIXES[Cause.HBM_EXHAUSTED]}"
        )
    return FIXES[Cause.HBM_EXHAUSTED]


def _vmem_fix(error: str) -> str:
    if scoped := _sizes("Scoped allocation with size SIZE and limit SIZE", error):
        flag = f"--xla_tpu_scoped_vmem_limit_kib={math.ceil(scoped[0] / 2**23) * 2**13}"
        return f"{_SMALLER_BLOCKS}. If the chip has that much VMEM, raise the limit: `export LIBTPU_INIT_ARGS={flag}`."
    if used := _sizes("Used SIZE of SIZE vmem", error):
        return (
            f"{_SMALLER_BLOCKS}, so that it needs under {used[1] / 2**20:g}M. If the chip has more VMEM than that, "
            f"raise the kernel's `vmem_limit_bytes` above {math.ceil(used[0])} instead; for an operation of XLA's own, "
            "set `--xla_tpu_scoped_vmem_limit_kib` in `LIBTPU_INIT_ARGS`."
        )
    return f"{_SMALLER_BLOCKS}, or raise its `vmem_limit_bytes` as far as the chip's VMEM allows."


SIGNATURES = (
    Signature(
        Cause.HBM_EXHAUSTED,
        Role.CAUSE,
        "One operation doesn't fit in the chip's vector memory (VMEM). This is not its HBM.",
        [
            "Ran out of memory in memory space {vmem|cmem}",
            "{CompileTimeScopedVmemOom|exceeded scoped vmem limit}",
            "would exceed memory ... space=vmem",
            "Largest program allocations in vmem",
        ],
        fix=_vmem_fix,
    ),
    Signature(
        Cause.HBM_EXHAUSTED,
        Role.CAUSE,
        "The program doesn't fit in the chip's scalar memory (SMEM). This is not its HBM, and no flag adds to it.",
        ["Ran out of memory in memory space {smem|sflag}", "would exceed memory ... space=smem"],
        fix="Give a kernel smaller scalar operands, such as its index tables. Otherwise compile a smaller program: "
        "loop over layers with `scan`, or cut it with `torch_xla.sync()`.",
    ),
    Signature(
        Cause.HBM_EXHAUSTED,
        Role.CAUSE,
        "The program doesn't fit in a chip's memory.",
        [
            "Ran out of memory {in memory space hbm|on HBM}",
            "{Exceeded hbm capacity|exceeds available HBM|CompileTimeHbmOom}",
            "{Largest program allocations in hbm|Total hbm usage >=}",
            "Attempting to {allocate|reserve} ... That was not possible",
            f"{_EXHAUSTED} ... {{Error allocating device buffer|Error loading program}}",
            f"{_EXHAUSTED} ... {{space=hbm|of hbm|in hbm|_HBM0|Failed to allocate request for}}",
            "Runtime{Buffer|Program}AllocationFailure",
            "Allocation (size= ... would exceed memory ... space=hbm",
        ],
        fix=_hbm_fix,
    ),
    Signature(
        Cause.HBM_EXHAUSTED,
        Role.SYMPTOM,
        "XLA could not allocate a buffer.",
        [
            "{RESOURCE_EXHAUSTED|Resource exhausted}: {Out of memory while trying|OOM when allocating|XLA:TPU compile}",
            "Allocation (size= ... would exceed memory",
            "{RESOURCE_EXHAUSTED|Resource exhausted}: ... {Failed to allocate|ran out of memory|Error allocating}",
            "{RESOURCE_EXHAUSTED|Resource exhausted}: Attempting to {allocate|reserve}",
        ],
        alternatives=(Cause.HOST_MEMORY_EXHAUSTED,),
    ),
    Signature(
        Cause.HBM_EXHAUSTED,
        Role.SYMPTOM,
        "The model leaves too little of the chips' memory for vLLM's cache.",
        [
            "{No available memory for the cache blocks|larger than the available KV cache memory}",
            "maximum number of tokens that can be stored in KV cache",
            "Error: ... exceeds total_hbm_limit_cap",
        ],
        fix="Lower `--max-model-len`, or raise `--tensor-parallel-size` or `--gpu-memory-utilization`.",
    ),
    # The end of the compiler's report, whose first line may have been cut off.
    Signature(
        Cause.HBM_EXHAUSTED,
        Role.HINT,
        "This lists what did not fit in the chip's vector memory (VMEM).",
        ["Allocation type: scoped"],
        fix=_vmem_fix,
    ),
    Signature(
        Cause.HBM_EXHAUSTED,
        Role.HINT,
        "This lists what did not fit in a chip's memory.",
        ["Allocation type: HLO temp"],
    ),
    Signature(
        Cause.HOST_MEMORY_EXHAUSTED,
        Role.CAUSE,
        "The host's shared memory, /dev/shm, is full. A container has only 64 MB by default.",
        ["{insufficient|out of} shared memory", "unable to write to file </torch_", "is killed by signal: Bus error"],
        fix="Give the container more, with `docker run --shm-size=16g` or a volume of medium Memory at /dev/shm. "
        "Or use fewer loader workers.",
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
            "{unable to mmap|Error: mmap} ... Cannot allocate memory",
            "LLVM ERROR: out of memory",
            "DefaultCPUAllocator: {can't allocate memory|not enough memory}",
            "{RESOURCE_EXHAUSTED|INTERNAL}: ... Out of memory allocating ... bytes",
            "Ran out of memory in memory space host",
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
        Cause.HOST_MEMORY_EXHAUSTED,
        Role.HINT,
        "A loader's worker process died. Most often the kernel ended it, for lack of RAM.",
        ["DataLoader worker (pid ... exited unexpectedly"],
        fix="Use fewer workers. With `num_workers=0`, any error of the loader's own shows itself.",
        alternatives=(Cause.HOST_CRASHED, Cause.USER_ERROR),
    ),
)
