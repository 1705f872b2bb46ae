"""Errors from opening the chips and joining the other hosts."""

from tpu_ray.core.errors import Cause
from tpu_ray.diagnosis.known_errors.fixes import FIXES
from tpu_ray.diagnosis.known_errors.signature import Role, Signature

_DEVICE = "{/dev/accel|/dev/vfio/}"

SIGNATURES = (
    Signature(
        Cause.DEVICE_BUSY,
        Role.CAUSE,
        "Another process holds this host's chips.",
        [
            "{TPU|libtpu.so} {is |}already in use by",
            f"{_DEVICE} ... Device or resource busy",
            f"Device or resource busy: {_DEVICE}",
            "TPU initialization failed: ... Device or resource busy",
            "waiting for TPU VFIO devices to be released",
        ],
    ),
    Signature(
        Cause.DEVICE_BUSY,
        Role.CAUSE,
        "The TPU runtime can't take its lock or its chips, which usually means that another process has them.",
        [
            "when accessing libtpu multi-process lockfile",
            "libtpu_lockfile ... Permission denied",
            "open(/dev/accel ... ): Operation not permitted",
        ],
        alternatives=(Cause.BAD_ENVIRONMENT,),
    ),
    Signature(
        Cause.DEVICE_BUSY,
        Role.SYMPTOM,
        "The TPU runtime could not open a chip.",
        [
            "Couldn't open {iommu group|device:} /dev/",
            "Error: ... TPU platform already registered for platform",
        ],
        alternatives=(Cause.NO_TPU_DRIVER, Cause.BAD_ENVIRONMENT),
    ),
    Signature(
        Cause.BAD_ENVIRONMENT,
        Role.CAUSE,
        "This user or container may not use the chips.",
        [
            f"open({_DEVICE} ... ): Permission denied",
            "open(/dev/vfio/ ... ): Operation not permitted",
            "Couldn't mmap: {Resource temporarily unavailable|Cannot allocate memory|Operation not permitted}",
        ],
        fix="Check `ls -l /dev/accel* /dev/vfio/` and `ulimit -l`. "
        "A container needs the devices and `--ulimit memlock=-1`.",
        alternatives=(Cause.NO_TPU_DRIVER, Cause.DEVICE_BUSY),
    ),
    Signature(
        Cause.NO_TPU_DRIVER,
        Role.CAUSE,
        "The TPU runtime sees no chips: the VM image has no driver for them, a container lacks the devices, "
        "or this is not a TPU host.",
        [
            "No {jellyfish|ba16c7433|dragonfish|pufferfish|viperfish|ghostlite} device found",
            "TPU initialization failed: No ... {device|devices} found",
            f"open({_DEVICE} ... ): No such {{file|device}}",
            f"cannot access {_DEVICE} ... No such file",
            "Couldn't open vfio container",
            "was requested but no hardware is found",
        ],
        fix=f"{FIXES[Cause.NO_TPU_DRIVER]} If chips are listed, libtpu may be older than they are: upgrade it.",
        alternatives=(Cause.BAD_ENVIRONMENT, Cause.VERSION_MISMATCH),
    ),
    Signature(
        Cause.NO_TPU_DRIVER,
        Role.SYMPTOM,
        "The framework found no TPU.",
        [
            "No TPU {device|devices|chips} {found|detected|were found}",
            "No TPU_SYSTEM device found",
            "No matching devices found for '/device:TPU_SYSTEM",
            "Error: ... {No TPU platform found|No TPU Platform available|TPU platform not available}",
            "Error: ... Backend 'tpu' provides no devices",
            "Error: ... TpuPlatform is not available",
        ],
        alternatives=(Cause.BAD_ENVIRONMENT, Cause.DEVICE_BUSY),
    ),
    Signature(
        Cause.TOPOLOGY_UNAVAILABLE,
        Role.SYMPTOM,
        "The TPU runtime could not assemble the slice. Often the program was not started on every host, "
        "but a wrong VM image or libtpu gives the same text.",
        [
            "Failed to get global TPU topology",
            "Mesh build {failed|was incomplete}",
            "Failed to {get|fetch|discover|retrieve} {the |}TPU topology",
            "SLICE_FAILURE_INIT_ERROR",
            "Global core array does not contain host cores",
        ],
        alternatives=(Cause.HOST_MISSING, Cause.NO_TPU_DRIVER, Cause.VERSION_MISMATCH, Cause.HARDWARE_FAULT),
    ),
    Signature(
        Cause.HOST_MISSING,
        Role.HINT,
        "The TPU runtime is waiting for the other hosts of the slice.",
        [
            "TPU backend initialization is taking more than",
            "Did you run your code on all TPU hosts",
            "in {make_tpu_client|tpu_client_timer_callback|get_xla_supported_devices} ... KeyboardInterrupt",
        ],
        alternatives=(Cause.NETWORK_BLOCKED, Cause.DEVICE_BUSY),
        seen_by_peer=True,
    ),
    Signature(
        Cause.HOST_MISSING,
        Role.SYMPTOM,
        "Some hosts never joined the others at start-up.",
        [
            "Barrier timed out ... {PjRT_Client_Connect|Wait_for_all_tasks_to_register|WaitForAllTasks}",
            "coordination service as cluster registration failed",
            "Getting {local topologies|global topology} failed",
            "GetKeyValue() timed out with key: ... {local_topology|global_topology}",
            "Timed out after ... waiting for clients",
            "Timed out initializing process group in store based barrier",
            "Timed out waiting for all {tasks|nodes} to connect",
        ],
        alternatives=(Cause.NETWORK_BLOCKED, Cause.PEER_FAILED),
        seen_by_peer=True,
    ),
    Signature(
        Cause.NETWORK_BLOCKED,
        Role.SYMPTOM,
        "This host could not reach another at start-up: a port is blocked, or nothing was started there.",
        [
            "{DEADLINE_EXCEEDED|Deadline Exceeded|UNAVAILABLE} ... CoordinationService/RegisterTask",
            "CoordinationService/RegisterTask ... Deadline Exceeded",
            "Connect() timed out after",
            "Failed to establish SliceBuilder grpc channel",
            "Failed to connect to client mesh master",
            "channel->WaitForConnected",
            "client socket has {timed out after|failed to connect to any network address}",
            "Failed to recognize coordinator address",
            "Gloo connectFullMesh failed ... {Connection refused|No route to host|Network is unreachable}",
        ],
        alternatives=(Cause.HOST_MISSING,),
        seen_by_peer=True,
    ),
    Signature(
        Cause.NETWORK_BLOCKED,
        Role.CAUSE,
        "The TPU runtime can't reach a service that it needs, as happens in a container without host networking.",
        [
            "TPU initialization failed: ... Failed to connect to",
            "Failed to connect to {[::]|localhost|127.0.0.1}:8353",
        ],
        alternatives=(Cause.BAD_ENVIRONMENT,),
    ),
    Signature(
        Cause.NETWORK_BLOCKED,
        Role.HINT,
        "A service that the job needs could not be reached.",
        [
            "{Failed to|Unable to} connect to GCS {at|within}",
            "Timed out while waiting for GCS to become available",
            "Getting metadata[ ... failed for",
            "Failed to connect to remote server at address: grpc://",
            "UnavailableError: ... failed to connect to all addresses",
        ],
        alternatives=(Cause.HOST_MISSING, Cause.BAD_ENVIRONMENT),
    ),
    Signature(
        Cause.NETWORK_BLOCKED,
        Role.HINT,
        "The Hugging Face Hub could not be reached.",
        ["OSError: We couldn't connect to https://huggingface.co"],
        fix="Check the model's name. A VM with no external address needs Cloud NAT, or a copy in `HF_HOME`.",
        alternatives=(Cause.STORAGE_ERROR, Cause.USER_ERROR),
    ),
    Signature(
        Cause.NETWORK_BLOCKED,
        Role.AFTERMATH,
        "Nothing answers at an address that the job needs.",
        ["failed to connect to all addresses"],
        fix=f"Read the log of the process that should listen there: it may have ended. {FIXES[Cause.NETWORK_BLOCKED]}",
        alternatives=(Cause.PEER_FAILED, Cause.HOST_MISSING),
        seen_by_peer=True,
        only_if_fatal=True,
    ),
    Signature(
        Cause.BAD_ENVIRONMENT,
        Role.SYMPTOM,
        "The port that the hosts are to meet at is taken, most often by an earlier run.",
        ["server socket has failed to listen on any local network address"],
        fix="See who has it with `ss -ltnp`. End that process if it is yours, or set another `MASTER_PORT`.",
        alternatives=(Cause.DEVICE_BUSY,),
    ),
    Signature(
        Cause.CPU_FALLBACK,
        Role.SYMPTOM,
        "The framework found no TPU and went on with the CPU.",
        [
            "No {GPU/TPU|TPU/GPU|TPU|GPU or TPU} {found|detected|available} ... {falling back to|using|running on} CPU",
            "A Google TPU may be present on this machine",
            "Defaulting to PJRT_DEVICE=CPU",
            "TPU not {found|available|detected} ... {falling back to|using|running on} CPU",
        ],
        alternatives=(Cause.NO_TPU_DRIVER,),
    ),
    Signature(
        Cause.HOSTS_INDEPENDENT,
        Role.SYMPTOM,
        "The hosts are not joined into one job, so each runs alone.",
        [
            "{Distributed system is not available|Distributed JAX not initialized}",
            "Error: ... please initialize it via jax.distributed.initialize()",
        ],
        alternatives=(Cause.UNSUPPORTED_CALL,),
    ),
    Signature(
        Cause.UNKNOWN,
        Role.AFTERMATH,
        "The TPU runtime failed to start, for a reason that is not a known one.",
        [
            "TPU initialization failed",
            "Failed to initialize TPU system",
            "Error: Unable to initialize backend 'tpu'",
        ],
        alternatives=(Cause.DEVICE_BUSY, Cause.NO_TPU_DRIVER, Cause.BAD_ENVIRONMENT),
    ),
)
