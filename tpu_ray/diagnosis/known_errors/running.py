"""Errors from a job that has started: collectives, checkpoints and chips."""

from tpu_ray.core.errors import Cause
from tpu_ray.diagnosis.known_errors.signature import Role, Signature
from tpu_ray.diagnosis.storage import storage_fix

_CHECKPOINT_FILE = "{.orbax-checkpoint-tmp|ocdbt.process_|manifest.ocdbt|.distcp|array_metadatas}"

SIGNATURES = (
    Signature(
        Cause.PROGRAM_MISMATCH,
        Role.CAUSE,
        "The hosts launched different programs, or the same ones in another order.",
        [
            "unexpected {peer|leader} shows up in the launch group",
            "different launch id than the current group leader",
            "likely caused by {running different modules|inconsistent launch order|inconsistent HLO module}",
            "sync_global_devices name mismatch",
            "Detected mismatch between collectives on ranks",
            "op.preamble.length <= op.nbytes",
            "Mismatching rendezvous tags",
            "ArrayMetadata Store contains different",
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
            "ArrayMetadata Store contains metadata from just one process",
            "Unable to set up cluster storage",
            "Check that all nodes in the cluster have read/write access",
            f"No such file or directory: ... {_CHECKPOINT_FILE}",
            f"Error: ... {_CHECKPOINT_FILE} ... {{No such file or directory|does not exist}}",
        ],
        alternatives=(Cause.USER_ERROR,),
    ),
    Signature(
        Cause.STORAGE_NOT_SHARED,
        Role.CAUSE,
        "The TPU's hosts can't read the local disk of the machine that drives them.",
        ["File system scheme [local] not implemented"],
        fix="Put the data, the model and the checkpoints in a bucket, and give their `gs://` paths.",
    ),
    Signature(
        Cause.STORAGE_NOT_SHARED,
        Role.SYMPTOM,
        "A checkpoint's file is missing where several processes look for it. It may be on another host's disk.",
        ["Exception in device= ... No such file or directory: ... {.ckpt|checkpoint}"],
        alternatives=(Cause.USER_ERROR,),
    ),
    Signature(
        Cause.USER_ERROR,
        Role.SYMPTOM,
        "The checkpoint holds other names or shapes than the state that it is restored into.",
        [
            "is not compatible with the stored shape",
            "restore item and on-disk value metadata tree structures do not match",
            "The target dict keys and state dict keys do not match",
            "NotFoundError: ... Key ... not found in checkpoint",
        ],
        fix="Build the model and the optimizer with the settings that the checkpoint was saved with, or restore only "
        "the part that fits. For a new run, use a new `checkpoint_dir`.",
        alternatives=(Cause.VERSION_MISMATCH,),
    ),
    Signature(
        Cause.USER_ERROR,
        Role.SYMPTOM,
        "Orbax takes only an absolute path, and does not write over a checkpoint.",
        [
            "Checkpoint path should be absolute",
            "{ValueError: Destination|StepAlreadyExistsError: Checkpoint for step} ... already exists",
        ],
        fix="Give an absolute path or a `gs://` one that is not in use yet. To go on with a run, restore it first.",
    ),
    Signature(
        Cause.USER_ERROR,
        Role.SYMPTOM,
        "There is no finished checkpoint at that path.",
        [
            "Found incomplete checkpoint at",
            "No structure could be identified for the checkpoint",
            "TensorSliceReader constructor: Failed to find any matching files",
        ],
        fix="Give the folder of a step that was saved whole. End a job that saves with `wait_until_finished()`.",
        alternatives=(Cause.STORAGE_NOT_SHARED, Cause.STORAGE_ERROR),
    ),
    Signature(
        Cause.STORAGE_ERROR,
        Role.SYMPTOM,
        "A disk is full, or a bucket has refused a request.",
        [
            "{[Errno 28]|Error:|failed:|write error:|RESOURCE_EXHAUSTED:} ... No space left on device",
            "OSError: [Errno {122] Disk quota exceeded|5] Input/output error|116] Stale file handle}",
            "The node was low on resource: ephemeral-storage",
            "does not have storage.{objects|buckets}.",
            "Provided scope(s) are not authorized",
            "exceeded the rate limit for object mutation",
        ],
        fix=storage_fix,
    ),
    Signature(
        Cause.STORAGE_ERROR,
        Role.SYMPTOM,
        "A bucket kept failing or refusing requests.",
        [
            "retry attempts failed ... HTTP response code {408|429|500|502|503|504}",
            "Permission denied: Error executing an HTTP request: HTTP response code {401|403}",
        ],
        fix=storage_fix,
        alternatives=(Cause.NETWORK_BLOCKED,),
    ),
    Signature(
        Cause.DIVERGED,
        Role.SYMPTOM,
        "The model's numbers are no longer finite.",
        [
            "FloatingPointError: invalid value ({nan|inf}) encountered in",
            "diverged: the {loss is|state after step}",
            "Tensor had {NaN|Inf} values",
            "{Model diverged with loss|NanLossDuringTrainingError}",
            "Error: {Loss is nan|Loss is inf|NaN loss|Non-finite loss}",
        ],
    ),
    Signature(
        Cause.DIVERGED,
        Role.HINT,
        "The loss is not a number.",
        [
            "{loss:|loss =|loss is|loss became} nan",
            "{NaN loss detected|NaN detected in loss|NaN or Inf found in input}",
        ],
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
        Cause.HARDWARE_FAULT,
        Role.HINT,
        "The TPU runtime reported a fatal error. A faulty program can cause one too.",
        [
            "Program or fatal {TPU |}error occurred",
        ],
        alternatives=(Cause.PROGRAM_MISMATCH, Cause.PEER_FAILED),
    ),
)
