"""Errors from compiling and running a program: the TPU compiler, Mosaic, sharding, and arrays that span hosts."""

from tpu_ray.core.errors import Cause
from tpu_ray.diagnosis.known_errors.signature import Role, Signature

SIGNATURES = (
    Signature(
        Cause.UNSUPPORTED_CALL,
        Role.CAUSE,
        "A Pallas kernel was given sharded arrays, and the compiler can't split a kernel.",
        ["Mosaic kernels cannot be automatically partitioned"],
        fix="Wrap the kernel's call in `jax.shard_map`, with a spec for each input and output.",
    ),
    Signature(
        Cause.UNSUPPORTED_CALL,
        Role.SYMPTOM,
        "The TPU compiler can't compile something in a Pallas kernel, on this generation of TPU or in this release.",
        [
            "{Mosaic failed to compile|Failed to compile a Mosaic|Internal TPU kernel compiler error}",
            "Unimplemented primitive in Pallas {TPU|Mosaic}",
            "The Pallas TPU lowering currently {requires|supports}",
            "{LoweringException|MosaicError|pallas.mosaic.error_handling.VerificationError}:",
            "Only interpret mode is supported on CPU backend",
        ],
        fix="Rewrite the operation that the error names: compute in 32 bits, keep a block's last two dimensions at "
        "multiples of 8 and 128, and reshape outside the kernel. Newer releases support more: "
        "`pip install -U 'jax[tpu]'`.",
        alternatives=(Cause.VERSION_MISMATCH,),
    ),
    Signature(
        Cause.UNSUPPORTED_CALL,
        Role.CAUSE,
        "The program uses a 64-bit type that TPUs lack.",
        [
            "Element type {C128|F64|S64|U64} is not supported on TPU",
            "While rewriting computation to not contain X64 element types",
            "{Only F32 and C64 types are implemented|Unsupported CVT X64 expansion}",
        ],
        fix="Use 32-bit types: leave `jax_enable_x64` off, or cast the tensor. Or run that part on the CPU.",
    ),
    Signature(
        Cause.UNSUPPORTED_CALL,
        Role.CAUSE,
        "The program has an operation or a type that the TPU's compiler lacks.",
        [
            "Detected unsupported operations when trying to compile",
            "{MLIR translation rule for primitive|Translation rule for primitive} ... not found for platform",
            "Error: ... {not supported on|not implemented on|not implemented for|unsupported on} {TPU|the TPU}",
            "Could not run ... with arguments from the XLA backend",
            "{Custom emitter for|Custom call target} ... {not found|is not implemented}",
            "No registered implementation for {FFI |untyped |}custom call to",
            "No registered ... OpKernel for XLA_TPU_JIT",
            "{inputs|parameters} ... than supported (limit",
        ],
        fix="Replace the operation that the error names, or run it on the CPU, as with `jax.pure_callback`.",
    ),
    Signature(
        Cause.UNSUPPORTED_CALL,
        Role.SYMPTOM,
        "The program has a shape that depends on its data, and the TPU's compiler needs fixed ones.",
        ["must be a compile-time constant", "Compilation failure: ... {dynamic|not fully defined|static shape}"],
        fix="Pad to a fixed shape and mask, and drop a short last batch, as with `drop_remainder=True`.",
        alternatives=(Cause.USER_ERROR,),
    ),
    Signature(
        Cause.UNSUPPORTED_CALL,
        Role.CAUSE,
        "One host tried to place an array on other hosts' devices.",
        [
            "must be a Device or a Sharding which represents addressable devices",
            "Cannot {copy array to non-addressable device|reshard an input that is not fully addressable}",
            "Passing non-trivial shardings for numpy inputs is not allowed",
            "first argument must be a fully addressable array",
            "Cannot serialize host local {arrays|jax.Array}",
        ],
        fix="Build the array from each host's part, with `jax.make_array_from_process_local_data` or "
        "`jax.make_array_from_callback`. To reshard one, pass it through a `jax.jit` with `out_shardings`.",
        alternatives=(Cause.USER_ERROR,),
    ),
    Signature(
        Cause.UNSUPPORTED_CALL,
        Role.CAUSE,
        "A jitted function closes over an array that is spread over several hosts.",
        ["Closing over jax.Array that spans non-addressable"],
        fix="Pass the array to the function as an argument of `jax.jit`.",
        alternatives=(Cause.USER_ERROR,),
    ),
    Signature(
        Cause.UNSUPPORTED_CALL,
        Role.CAUSE,
        "One host asked for the value of an array that is spread over all of them.",
        ["Fetching value for jax.Array that spans non-addressable"],
        fix="Call `multihost_utils.process_allgather(x, tiled=True)` on every host, or read `x.addressable_shards`. "
        "If a jitted function closes over the array, pass it as an argument.",
        alternatives=(Cause.USER_ERROR,),
    ),
    Signature(
        Cause.UNSUPPORTED_CALL,
        Role.CAUSE,
        "An operation outside `jax.jit` was given an array that is spread over several hosts.",
        [
            "Running operations on Arrays that are not fully addressable",
            "Error: ... {non-addressable|not fully addressable}",
        ],
        fix="Compute it inside a `jax.jit` on every host, or gather it first with `multihost_utils.process_allgather`.",
        alternatives=(Cause.USER_ERROR,),
    ),
    Signature(
        Cause.DATA_MISMATCH,
        Role.CAUSE,
        "The hosts gave JAX different values for an array that must be the same on all of them.",
        ["passed to device_put is not the same on each process"],
        fix="Give every host the same seed. If each is to have its own part, build the array with "
        "`jax.make_array_from_process_local_data`.",
        seen_by_peer=True,
    ),
    Signature(
        Cause.USER_ERROR,
        Role.SYMPTOM,
        "A dimension does not divide among the devices that are to split it.",
        [
            "which implies that the {global |}size of its dimension ... should be divisible by",
            "implies that array axis ... is partitioned ... times",
            "that are not evenly divisible by the corresponding mesh axis sizes",
        ],
        fix="Pad that dimension or the batch to a multiple of the axis, or drop the axis from the `PartitionSpec`.",
    ),
    Signature(
        Cause.USER_ERROR,
        Role.SYMPTOM,
        "The mesh has another number of devices than the job sees.",
        [
            "Number of {devices|slices} ... must {equal|be >=} the product",
            "does not match the product ... of the {ICI|DCN|} parallelism",
            "Failed to find assignment for logical_axis_index",
        ],
        fix="Make the mesh's sizes multiply to `jax.device_count()`. If that is too low, the job is on the CPU or "
        "not on every host: run `tpu-ray doctor --slice S`.",
        alternatives=(Cause.CPU_FALLBACK, Cause.HOSTS_INDEPENDENT),
    ),
    Signature(
        Cause.USER_ERROR,
        Role.SYMPTOM,
        "Arrays that meet in one computation lie on different devices.",
        [
            "Received incompatible devices for",
            "Sharding passed to {jit|pjit} does not match the sharding",
            "{Input tensor is not an XLA tensor|Expected all tensors to be on the same device}",
        ],
        fix="Put them all on one mesh or device first, with `jax.device_put` or `tensor.to(device)`.",
    ),
    Signature(
        Cause.USER_ERROR,
        Role.SYMPTOM,
        "A checkpoint is being restored with the sharding of other devices.",
        ["sharding passed to deserialization should be specified", "Topology mismatch detected"],
        fix="Give the restore a target: a `jax.ShapeDtypeStruct` for each array, with a sharding on today's mesh.",
    ),
    Signature(
        Cause.USER_ERROR,
        Role.SYMPTOM,
        "An array was used after it had been donated to a step.",
        [
            "Array has been deleted",
            "{deleted or donated|Attempt to donate the same buffer twice|Donation requested for}",
        ],
        fix="Use the step's result from then on. To keep the old array, copy it, or take it out of `donate_argnums`.",
    ),
    Signature(
        Cause.HOST_CRASHED,
        Role.AFTERMATH,
        "A TPU core halted. A kernel that reads out of bounds does that, and so do hosts that run different programs.",
        [
            "{Core halted unexpectedly|Accelerator device halted prematurely|RuntimeUnexpectedCoreHalt}",
            "Fatal error occurred during TPU execution",
            "Halt is unexpected, all pending programs will fail",
        ],
        fix="Check the indices of the operation that the error names, and that all hosts have the same code and "
        "shapes. If it is always the same host, run `tpu-ray doctor --slice S`.",
        alternatives=(Cause.PROGRAM_MISMATCH, Cause.HARDWARE_FAULT, Cause.USER_ERROR),
    ),
    Signature(
        Cause.HOST_CRASHED,
        Role.AFTERMATH,
        "A check in native code failed.",
        ["RET_CHECK failure", "Check failed:", "Non-OK-status:"],
        fix="Read the check's own message above. If it is not about your program, try other releases of the framework "
        "and libtpu, and report it with the output of `XLA_FLAGS=--xla_dump_to=FOLDER`.",
        alternatives=(Cause.USER_ERROR, Cause.VERSION_MISMATCH, Cause.UNSUPPORTED_CALL),
        only_if_fatal=True,
    ),
)
