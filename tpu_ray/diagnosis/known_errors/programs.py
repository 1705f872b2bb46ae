"""Errors from compiling and running a program: the TPU compiler, Mosaic, sharding, and arrays that span hosts."""

import re

from tpu_ray.core.errors import Cause
from tpu_ray.diagnosis.known_errors.signature import Role, Signature


def _kernel_fix(error: str) -> str:
    if re.search(r"lowering.*: (?:dynamic_slice|dynamic_update_slice|gather|scatter)|int indexing", error):
        how = "index the ref, as in `ref[pl.ds(start, size)]`, and not an array that was loaded from it"
    elif re.search("scalars (?:to|from) [SV]MEM|only allowed on VMEM", error):
        how = "keep scalars in SMEM and arrays in VMEM, and copy from any other memory with `pltpu.sync_copy`"
    else:
        how = (
            "compute in 32 bits, keep a block's last two dimensions at multiples of 8 and 128, "
            "and reshape outside the kernel"
        )
    return (
        f"Rewrite the operation that the error names: {how}. For a library's kernel, choose its plain XLA "
        "implementation. Newer releases support more: `pip install -U 'jax[tpu]'`."
    )


def _wide_type_fix(error: str) -> str:
    if "c64[" in error and not re.search(r"(?:[fsu]64|c128)\[", error):
        return "Apply that operation to `x.real` and `x.imag` apart, and join the results. Or run it on the CPU."
    return "Use 32-bit types: leave `jax_enable_x64` off, or cast the tensor. Or run that part on the CPU."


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
            "{Can only store scalars to SMEM|Can only load scalars from SMEM|Cannot store scalars to VMEM}",
            "{are only allowed on VMEM and SMEM references|Cannot do int indexing on TPU}",
            "XLA layout ... does not match {Mosaic|MLIR} layout",
        ],
        fix=_kernel_fix,
        alternatives=(Cause.VERSION_MISMATCH,),
    ),
    Signature(
        Cause.UNSUPPORTED_CALL,
        Role.SYMPTOM,
        "A Pallas kernel is being compiled for the CPU.",
        ["Only interpret mode is supported on CPU backend"],
        fix="If `jax.devices()` should list TPUs, set `JAX_PLATFORMS=tpu,cpu` to see why it doesn't. "
        "To run on the CPU, give the kernel `interpret=True`.",
        alternatives=(Cause.CPU_FALLBACK,),
    ),
    Signature(
        Cause.UNSUPPORTED_CALL,
        Role.CAUSE,
        "The program uses a 64-bit or complex type where TPUs lack it.",
        [
            "Element type {C128|F64|S64|U64} is not supported on TPU",
            "While rewriting computation to not contain X64 element types",
            "{Only F32 and C64 types are implemented|Unsupported CVT X64 expansion}",
        ],
        fix=_wide_type_fix,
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
            "No registered {PyFunc|EagerPyFunc} OpKernel",
            "{inputs|parameters} ... than supported (limit",
        ],
        fix="Replace the operation that the error names, or run it on the CPU, as with `jax.pure_callback`.",
    ),
    Signature(
        Cause.UNSUPPORTED_CALL,
        Role.SYMPTOM,
        "The program has a shape that depends on its data, and the TPU's compiler needs fixed ones.",
        [
            "must be a compile-time constant",
            "Compilation failure: ... {dynamic|not fully defined|static shape|compile time constant}",
        ],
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
            "per-host batch size must be divisible by local runtime device count",
        ],
        fix="Pad that dimension or the batch to a multiple of the axis, make the axis smaller, or drop it from the "
        "`PartitionSpec`.",
    ),
    Signature(
        Cause.USER_ERROR,
        Role.SYMPTOM,
        "The mesh has another number of devices than the job sees.",
        [
            "Number of {devices|slices} ... must {equal|be >=} the product",
            "does not match the product ... of the {ICI|DCN|} parallelism",
            "Failed to find assignment for logical_axis_index",
            "computation that requires ... devices, but only",
            "Number of device IDs ... must match the global number of devices",
            "does not have attribute slice_index",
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
        Cause.USER_ERROR,
        Role.SYMPTOM,
        "An axis is named where no mesh or mapping has it.",
        ["requires a non-empty mesh", "Resource axis: ... is {not found in mesh|undefined}", "unbound axis name:"],
        fix="Make the call inside `with jax.set_mesh(mesh):`, or a collective inside `jax.shard_map`, and use that "
        "mesh's names for its axes.",
    ),
    Signature(
        Cause.USER_ERROR,
        Role.SYMPTOM,
        "The mesh has explicit axes, which newer releases of `jax.make_mesh` make by default.",
        ["can only refer to Auto axes of the mesh", "ShardingTypeError: ... out_sharding"],
        fix="Give `jax.make_mesh` a `jax.sharding.AxisType.Auto` for each axis in `axis_types`, or give the operation "
        "an `out_sharding`.",
        alternatives=(Cause.VERSION_MISMATCH,),
    ),
    Signature(
        Cause.UNSUPPORTED_CALL,
        Role.SYMPTOM,
        "The program is too large to compile, most often because it holds arrays as constants.",
        ["HloModuleProto exceeded maximum protobuf size", "Error: ... Failed to serialize the HloModuleProto"],
        fix="Pass weights and data as arguments of the `jax.jit` function, and don't close over them.",
        alternatives=(Cause.USER_ERROR,),
    ),
    Signature(
        Cause.UNSUPPORTED_CALL,
        Role.SYMPTOM,
        "A tensor on an XLA device has no memory on the host to save or load.",
        [
            "Attempted to access the data pointer on an invalid python storage",
            "know how to restore data location of ... tagged with xla",
        ],
        fix="Move the tensors to the CPU before saving, as with `model.to('cpu')` or `xm.save`. "
        "Load with `map_location='cpu'`.",
        alternatives=(Cause.USER_ERROR,),
    ),
    Signature(
        Cause.UNSUPPORTED_CALL,
        Role.SYMPTOM,
        "Code asks PyTorch for CUDA, or for a device function that it lacks on a TPU.",
        [
            "Error: PyTorch is not linked with support for",
            "Error: {Torch not compiled with CUDA enabled|Found no NVIDIA driver|No CUDA GPUs are available}",
            "Error: Distributed package doesn't have NCCL built in",
        ],
        fix="Skip that call on a TPU, or give it the TPU's device, such as `torch_xla.device()`. "
        "If it is in a library, turn that feature off or try a newer release.",
        alternatives=(Cause.BAD_ENVIRONMENT, Cause.USER_ERROR),
    ),
    Signature(
        Cause.UNSUPPORTED_CALL,
        Role.SYMPTOM,
        "This feature of PyTorch doesn't work on XLA devices.",
        [
            "Error: module torch has no attribute xla$",
            "fused=True requires all the params ... xla",
            "Cannot set version_counter for inference tensor",
        ],
        fix="Use `torch_xla.utils.checkpoint` for gradient checkpointing, an optimizer without `fused=True`, and "
        "`torch.no_grad()` in place of `torch.inference_mode()`.",
        alternatives=(Cause.VERSION_MISMATCH,),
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
