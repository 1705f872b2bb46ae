"""Errors from Ray, Kubernetes and the cloud, and processes that died."""

from tpu_ray.core.errors import Cause
from tpu_ray.diagnosis.known_errors.signature import Role, Signature

_FATAL_SIGNAL = "{SIGSEGV|SIGABRT|SIGBUS|SIGILL|SIGFPE}"

SIGNATURES = (
    Signature(
        Cause.HOST_MISSING,
        Role.HINT,
        "No Ray node has what the job asks for. A host never joined, or advertises fewer chips than it has.",
        [
            "No available node types can fulfill {resource request|placement group|cluster constraint}",
            "tasks with infeasible resource requests",
            "The {actor|task} is not schedulable",
            "cannot be scheduled right now. It requires",
            "exceeds the total number of available TPUs",
            "Cannot provide a placement group of",
        ],
        alternatives=(Cause.SLICE_BUSY, Cause.BAD_ENVIRONMENT),
        seen_by_peer=True,
    ),
    Signature(
        Cause.SLICE_BUSY,
        Role.HINT,
        "The slice could not be reserved: another job holds it, or it is not whole.",
        [
            "Failed to reserve TPU {head|slice}",
            "resource request cannot be scheduled right now",
            "cluster resources being claimed by actors",
            "The worker group startup timed out after",
            "Placement group creation timed out",
            "{Waiting for creating a|Timed out waiting for|Timed out waiting for the} placement group",
            "it may have become busy after being observed idle",
            "Insufficient google.com/tpu",
        ],
        alternatives=(Cause.HOST_MISSING,),
        seen_by_peer=True,
    ),
    # JAX's and Ray's generic errors list preemption among their guesses, so the bare word proves nothing.
    Signature(
        Cause.PREEMPTED,
        Role.CAUSE,
        "The cloud took a host back, or stopped it for maintenance.",
        [
            "{node|instance|TPU|VM|slice|pod} {was|has been|is being} preempted",
            "{DRAIN_NODE_REASON_PREEMPTION|AUTOSCALER_DRAIN_PREEMPTED|compute.instances.preempted}",
            "{state|state:|state=|state is|status:} PREEMPTED",
            "{in response to imminent node shutdown|impending-node-termination}",
            "{TERMINATE_ON_HOST_MAINTENANCE|terminateOnHostMaintenance|UNHEALTHY_MAINTENANCE}",
            "{had|due to|because of} a maintenance event",
            "TPUPollingThread found TPU ... in state {PREEMPTED|TERMINATED}",
            "{Preempted by a pod|Preempted by pod|Preempted to accommodate|PreemptionByScheduler}",
        ],
        seen_by_peer=True,
    ),
    Signature(
        Cause.PREEMPTED,
        Role.DEATH,
        "A host was told to shut down, as happens on preemption or maintenance, or when someone stops the job.",
        [
            "{Received preemption notice|this task will be preempted at}",
            "preemption_notifier.cc ... SIGTERM caught",
            "{node was terminated expectedly|Expected termination}: received SIGTERM",
            "Raylet received SIGTERM",
        ],
        alternatives=(Cause.HOST_LOST,),
    ),
    Signature(
        Cause.HOST_LOST,
        Role.SYMPTOM,
        "A host left the Ray cluster.",
        [
            "has been marked dead because",
            "{mistakenly been marked as dead|Node is dead because the health check failed}",
            "health check failed due to missing too many heartbeats",
            "The actor {died|is dead} because its node has died",
            "node was terminated unexpectedly",
            "{ray.exceptions.NodeDiedError|LocalRayletDiedError|The task's local raylet died}",
            "Task failed {due to the node dying|because the node it was running on is dead}",
            "Raylet is terminated",
            "Owner's node has crashed",
            "{NodeNotReady|Kubelet stopped posting node status}",
        ],
        alternatives=(Cause.PREEMPTED, Cause.HOST_MEMORY_EXHAUSTED, Cause.NETWORK_BLOCKED),
        seen_by_peer=True,
    ),
    Signature(
        Cause.HOST_LOST,
        Role.HINT,
        "The TPU worker behind an XRT session restarted or went away.",
        [
            "Aborted: Session ... is not found",
            "Cancelled by TearDown",
            "{Unavailable:|UnavailableError:} From /job:{tpu_worker|worker}",
        ],
        alternatives=(Cause.PREEMPTED, Cause.PEER_FAILED),
        seen_by_peer=True,
    ),
    Signature(
        Cause.HOST_CRASHED,
        Role.DEATH,
        "A process died in native code.",
        [
            "Fatal Python error: {Segmentation fault|Aborted|Bus error|Illegal instruction|Floating}",
            "{Segmentation fault|Aborted|Bus error|Illegal instruction} (core dumped)",
            "Segmentation fault$",
            f"{{***|terminated with signal|died with <Signals.|killed by}} {_FATAL_SIGNAL}",
            "Signal ... ({SIGSEGV|SIGABRT}) received",
            "{exit code|exit code:|exit status|exitcode:} {134|139|-11|-6}",
            "RAW: Raising signal {4|6|7|11} with default behavior",
            "*** Check failure stack trace",
            "{double free or corruption|free(): invalid pointer}",
        ],
        alternatives=(Cause.VERSION_MISMATCH, Cause.HARDWARE_FAULT),
    ),
    Signature(
        Cause.HOST_CRASHED,
        Role.DEATH,
        "A worker process died without a Python exception.",
        [
            "The worker died unexpectedly while executing",
            "A worker died or was killed while executing",
            "The actor is dead because its worker process has died",
            "Worker unexpectedly exits with a connection error code",
        ],
        alternatives=(Cause.HOST_MEMORY_EXHAUSTED, Cause.PEER_FAILED),
        seen_by_peer=True,
    ),
    Signature(
        Cause.HOST_CRASHED,
        Role.AFTERMATH,
        "A worker process ended, and the log doesn't say why.",
        [
            "The actor died unexpectedly before finishing",
            "A process in the process pool was terminated abruptly",
            "process ... terminated with exit code",
        ],
        alternatives=(Cause.HOST_MEMORY_EXHAUSTED, Cause.HOST_LOST, Cause.PEER_FAILED),
        seen_by_peer=True,
    ),
)
