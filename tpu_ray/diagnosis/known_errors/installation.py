"""Errors from packages, variables, and calls that this version or mode lacks."""

from tpu_ray.core.errors import Cause
from tpu_ray.diagnosis.known_errors.fixes import OTHER_RELEASE
from tpu_ray.diagnosis.known_errors.signature import Role, Signature

_SLICE_VARIABLE = "{TPU_WORKER_|TPU_PROCESS_|TPU_CHIPS_PER_|TPU_HOST_BOUNDS|TPU_VISIBLE_|TPU_ACCELERATOR_TYPE}"
_METADATA = "{metadata.google.internal|169.254.169.254}"
_FRAMEWORKS_OWN_FLAG = (
    "{xla_latency_hiding_scheduler_rerun|xla_tpu_prefer_async_allgather_to_allreduce|xla_tpu_enable_flash_attention"
    "|xla_tpu_use_enhanced_launch_barrier|xla_tpu_scheduler_percent_shared_memory_limit|xla_enable_async_all_gather"
    "|xla_enable_async_collective_permute}"
)
_FRAMEWORK = "{jax|jaxlib|torch_xla}"

SIGNATURES = (
    Signature(
        Cause.VERSION_MISMATCH,
        Role.CAUSE,
        "libtpu and the framework come from different releases.",
        [
            "Mismatched PJRT plugin PJRT API version",
            "Plugin PJRT API version ... is older than the minimum supported version",
            "Unexpected PJRT_ ... size: expected",
            "requires a {libtpu version|newer libtpu|more recent libtpu}",
            "libtpu {version |}is too old",
            "Unsupported Mosaic version",
            "Failed to deserialize {the Mosaic module|StableHLO|portable artifact}",
            "version incompatibility between the Mosaic kernel and the compiler",
            "{GetPjrtApi not found in|not available in this library}",
            "libtpu.so: undefined symbol",
            "Error: Unable to initialize backend 'tpu': module ... has no attribute",
        ],
    ),
    Signature(
        Cause.VERSION_MISMATCH,
        Role.CAUSE,
        "Packages that must match come from different releases.",
        [
            "{_XLAC|torch_xla/lib/|libtorch_|jaxlib/} ... .so: undefined symbol",
            "ImportError: ... undefined symbol: {_ZN|_ZTI|_ZTV}",
            "jaxlib is version ... but this version of jax requires",
            "jaxlib version ... is newer than and incompatible with jax",
            "This version of jax requires jaxlib version",
            "Op type not registered",
            "{is neither a type of a primitive operation|NodeDef mentions attr}",
            "cloud_tpu_init failed: ... libtpu",
            "operator torchvision::nms does not exist",
        ],
    ),
    Signature(
        Cause.VERSION_MISMATCH,
        Role.CAUSE,
        "A package was built for another release of NumPy or protobuf.",
        [
            "Error: ... numpy.dtype size changed",
            "Error: ... {_ARRAY_API not found|numpy.core.multiarray failed to import}",
            "compiled using NumPy 1.x cannot be run in NumPy 2",
            "Error: ... {Descriptors cannot be created|Descriptors cannot not be|incompatible Protobuf Gencode}",
        ],
        fix="Upgrade the package that was being imported, or install the NumPy or protobuf that it was built for, "
        "such as `pip install 'numpy<2'`. `pip check` lists conflicts.",
    ),
    Signature(
        Cause.VERSION_MISMATCH,
        Role.SYMPTOM,
        "The code or the model was made for another release of a library.",
        [
            "but Transformers does not recognize this architecture",
            "Keras 3, but this is not yet supported",
            "{JAX only supports TPU VMs|colab_tpu.setup_tpu() was required for older JAX}",
            "AttributeError: Config object has no attribute define_",
            "AttributeError: Unrecognized config option: jax_",
            "AttributeError: ArrayImpl object has no attribute device_buffer",
            "RuntimeError: Numpy is not available",
        ],
        fix="Install the release that it was made for, or update it as the error says. `pip list` shows what you have.",
        alternatives=(Cause.UNSUPPORTED_CALL,),
    ),
    Signature(
        Cause.VERSION_MISMATCH,
        Role.CAUSE,
        "Ray or Python differs between the hosts.",
        [
            "Version mismatch: The cluster was started with",
            "Error: Python minor versions differ between client and server",
        ],
        fix="Compare `ray --version` and `python --version` on every host, and install the same on all. "
        "On TPU VMs, `tpu-ray up` does that.",
    ),
    Signature(
        Cause.VERSION_MISMATCH,
        Role.CAUSE,
        "A package, such as an older Ray Serve, was written for protobuf 6 or earlier.",
        ["AttributeError: ... FieldDescriptor' object has no attribute 'label'"],
        fix="Run `pip install 'protobuf<7'` on every node, and start the cluster again.",
    ),
    Signature(
        Cause.VERSION_MISMATCH,
        Role.SYMPTOM,
        "Since PyTorch 2.6, torch.load reads only tensors by default, and this file holds other objects.",
        ["UnpicklingError: Weights only load failed"],
        fix="Upgrade the library that loads it. Or, if you trust the file, give `weights_only=False`.",
        alternatives=(Cause.USER_ERROR,),
    ),
    Signature(
        Cause.VERSION_MISMATCH,
        Role.SYMPTOM,
        "Code asks for a name that the installed framework doesn't have.",
        [
            "AttributeError: {partially initialized |}module {jax|_XLAC|torch_xla} ... has no attribute",
            f"ImportError: cannot import name ... from {_FRAMEWORK}",
            "AttributeError: jax. ... was {removed|deprecated} in JAX",
            f"No module named {_FRAMEWORK}.",
        ],
        fix=OTHER_RELEASE,
        alternatives=(Cause.UNSUPPORTED_CALL, Cause.USER_ERROR),
        like_a_typo=True,
    ),
    Signature(
        Cause.BAD_ENVIRONMENT,
        Role.CAUSE,
        "The variables that describe the slice are missing, malformed or don't fit it.",
        [
            "slice_builder_worker_addresses {specified|must be set|compact encoding}",
            "Expected ... worker addresses, got",
            "SliceBuilder worker address must be of",
            "'CLOUD_TPU_TASK_ID' not specified",
            "Invalid task id specified by",
            "Invalid --{deepsea|2a886c8}_",
            f"{{Invalid|Malformed|Failed to parse|KeyError:}} {_SLICE_VARIABLE}",
            f"Error: {_SLICE_VARIABLE} ... {{is not set|must be set}}",
            "KeyError: {TPU_NAME|ACCELERATOR_TYPE|COLAB_TPU_ADDR|XRT_TPU_CONFIG}",
            "{coordinator_address should|Number of processes must|id of the current process must} be defined",
            "process_id and num_processes must be nonnegative",
            "Unexpected task registered with task_name",
            "unsupported worker-network-endpoints format",
            "environment variable {MASTER_ADDR|MASTER_PORT|RANK|WORLD_SIZE} expected, but not set",
            "Failed to retrieve TPU slice name",
            "{In K8s, cluster automatic bootstrap only supports|To enable automatic bootstrap in a K8s cluster}",
        ],
    ),
    Signature(
        Cause.BAD_ENVIRONMENT,
        Role.CAUSE,
        "torch_xla can't read this VM's list of workers, which has bare host names.",
        ["torch_xla/_internal/tpu.py ... in get_worker_ips ... IndexError: list index out of range"],
        fix="Run the script with `tpu-ray exec`, which reads both forms of worker-network-endpoints. Or set "
        "`TPU_SKIP_MDS_QUERY=1` with `TPU_WORKER_HOSTNAMES` and the slice's other `TPU_*` variables.",
    ),
    Signature(
        Cause.BAD_ENVIRONMENT,
        Role.SYMPTOM,
        "The metadata server, which tells a host who it is, can't be reached.",
        [
            f"Error: ... {_METADATA} ... {{Max retries exceeded|timed out|Failed to|Name or service not known}}",
            "Failed to get TPU metadata ... {Couldn't connect to server|Couldn't resolve host|Timeout was reached}",
        ],
        fix="On a TPU VM, start the container with `--net=host`, and exempt metadata.google.internal from any proxy. "
        "Or set `TPU_SKIP_MDS_QUERY=1` with the slice's `TPU_*` variables. With no TPU, set `JAX_PLATFORMS=cpu`.",
        alternatives=(Cause.NETWORK_BLOCKED,),
    ),
    # libtpu also prints these when it only compiles, and goes on.
    Signature(
        Cause.BAD_ENVIRONMENT,
        Role.HINT,
        "The TPU runtime could not learn which host this is.",
        [
            "Failed to get TPU metadata",
            "could not determine TPU {worker|accelerator type}",
            "common_lib.cc ... Failed to fetch URL on try",
            "Error: ... {404|Not Found} ... /computeMetadata/v1/instance/attributes/",
        ],
        fix="A 404 means that this machine has no TPU metadata: run on the TPU VM itself, or on GKE in a pod that "
        "requests google.com/tpu. Or set `TPU_SKIP_MDS_QUERY=1` with the slice's `TPU_*` variables. "
        "With no TPU, set `JAX_PLATFORMS=cpu`.",
        alternatives=(Cause.NO_TPU_DRIVER, Cause.NETWORK_BLOCKED),
    ),
    Signature(
        Cause.VERSION_MISMATCH,
        Role.CAUSE,
        "libtpu doesn't know a flag that the framework sets by itself, so they come from different releases.",
        [f"Unknown command line flag {_FRAMEWORKS_OWN_FLAG}"],
        alternatives=(Cause.BAD_ENVIRONMENT,),
    ),
    Signature(
        Cause.BAD_ENVIRONMENT,
        Role.CAUSE,
        "XLA was given a flag that it doesn't know, at least in this release or in that variable.",
        [
            "Unknown {flag|flags} in {XLA_FLAGS|TF_XLA_FLAGS|LIBTPU_INIT_ARGS}",
            "Unknown command line flag {xla_|megascale_|deepsea_|2a886c8_}",
        ],
        fix="Find who sets it, with `env | grep -E 'XLA|LIBTPU'` and in the code, and take it out. "
        "Flags that start with xla_tpu_ belong in `LIBTPU_INIT_ARGS`, and not in `XLA_FLAGS`.",
        alternatives=(Cause.VERSION_MISMATCH,),
    ),
    Signature(
        Cause.BAD_ENVIRONMENT,
        Role.CAUSE,
        "A framework setting is missing or has a value that this version doesn't know.",
        [
            "Missing XLA configuration",
            "PJRT_DEVICE is not set",
            "Unknown PJRT_DEVICE",
            "Error: ... is not in the list of known backends",
            "Error: Unable to initialize backend {'tpu_driver'|'cuda'}",
        ],
        fix="Run `env | grep -E 'XLA|PJRT|JAX|LIBTPU'`, and correct what the error names. "
        "torch_xla needs `PJRT_DEVICE=TPU`.",
        alternatives=(Cause.VERSION_MISMATCH,),
    ),
    Signature(
        Cause.BAD_ENVIRONMENT,
        Role.CAUSE,
        "A shared library is missing, or the loader can't find it.",
        [
            "{ImportError|^OSError}: ... cannot open shared object file",
            "ImportError: lib ... .so",
            "error while loading shared libraries",
            "ImportError: ... version {GLIBC_|GLIBCXX_|CXXABI_} ... not found",
        ],
        fix="Install the library, or add its folder to the path: `export LD_LIBRARY_PATH=FOLDER:$LD_LIBRARY_PATH`. For "
        "libpython, `python -c 'import sysconfig; print(sysconfig.get_config_var(\"LIBDIR\"))'` prints the folder.",
    ),
    Signature(
        Cause.BAD_ENVIRONMENT,
        Role.SYMPTOM,
        "pip can't install what was asked for.",
        [
            "ERROR: {Could not find a version that satisfies|No matching distribution found}",
            "ERROR: {HTTP error 404 while getting|HTTP error 403 while getting}",
            "ERROR: Package ... requires a different Python",
            "is not a supported wheel on this platform",
        ],
        fix="Choose a release that exists for this Python and machine: `pip index versions NAME` lists them. "
        "Nightly builds are removed after a while.",
        alternatives=(Cause.VERSION_MISMATCH,),
    ),
    Signature(
        Cause.BAD_ENVIRONMENT,
        Role.SYMPTOM,
        "The packages that were asked for need conflicting releases.",
        [
            "{ERROR: ResolutionImpossible|package versions have conflicting dependencies}",
            "No solution found when resolving",
        ],
        fix="Correct or loosen the pins that the installer names. `pip install --dry-run` tries them out.",
        alternatives=(Cause.VERSION_MISMATCH,),
    ),
    Signature(
        Cause.BAD_ENVIRONMENT,
        Role.SYMPTOM,
        "pip could not build a package from its sources.",
        [
            "error: {metadata-generation-failed|subprocess-exited-with-error|legacy-install-failure}",
            "ERROR: {Failed building wheel for|Could not build wheels for|Failed to build installable wheels}",
        ],
        fix="The build's own output says why. Choose a release of that package that has a wheel for this Python "
        "(`pip install --only-binary NAME NAME`), or upgrade the package that pulls it in.",
        alternatives=(Cause.VERSION_MISMATCH,),
    ),
    Signature(
        Cause.BAD_ENVIRONMENT,
        Role.SYMPTOM,
        "The model or data set is gated, and this host has no token that may read it.",
        ["{GatedRepoError:|Cannot access gated repo|You are trying to access a gated repo}"],
        fix="Accept its terms on the Hugging Face Hub, and set `HF_TOKEN` on every host.",
        alternatives=(Cause.STORAGE_ERROR,),
    ),
    Signature(
        Cause.BAD_ENVIRONMENT,
        Role.HINT,
        "The process has reached its limit of open files or threads.",
        [
            "{[Errno 24]|Error:} Too many open files",
            "RuntimeError: {received 0 items of ancdata|can't start new thread}",
        ],
        fix="Raise `ulimit -n` or `ulimit -u` before the job starts, or use fewer loader workers.",
        alternatives=(Cause.USER_ERROR, Cause.HOST_MEMORY_EXHAUSTED),
    ),
    Signature(
        Cause.BAD_ENVIRONMENT,
        Role.SYMPTOM,
        "This installation has no support for TPUs, or was not told which TPU to use.",
        [
            "No OpKernel was registered to support Op {ConfigureDistributedTPU|TPUReplicate}",
            "{Please provide a TPU Name to connect to|Could not lookup TPU metadata from name}",
            "RuntimeError: Failed to infer device type",
        ],
        fix="Run on a TPU VM with the TPU build, such as `tensorflow-tpu` or `vllm-tpu`. "
        "There, TensorFlow takes `TPUClusterResolver(tpu='local')`.",
        alternatives=(Cause.NO_TPU_DRIVER, Cause.VERSION_MISMATCH),
    ),
    # Without 'Error:' this is JAX trying each backend in turn, which is harmless.
    Signature(
        Cause.BAD_ENVIRONMENT,
        Role.SYMPTOM,
        "The framework or its TPU library is not installed in this Python environment.",
        [
            "Error: ... Failed to open ... libtpu.so",
            "Error: ... libtpu not found",
            "Error: ... {Unknown backend tpu|Unknown backend: 'tpu'|Backend 'tpu' is not in the list}",
            "Error: No module named {jax|jaxlib|libtpu|torch_xla|_XLAC}$",
            "jax requires jaxlib to be installed",
            "JAX TPU support not installed",
        ],
        fix="On every host, `pip install 'jax[tpu]'` or `pip install 'torch_xla[tpu]'`, "
        "or point `python=` at a Python that has it.",
        alternatives=(Cause.VERSION_MISMATCH, Cause.NO_TPU_DRIVER),
    ),
    Signature(
        Cause.UNSUPPORTED_CALL,
        Role.CAUSE,
        "get_xla_supported_devices no longer takes a device kind.",
        [
            "in get_xla_supported_devices ... TypeError: slice indices must be",
            "get_xla_supported_devices() got an unexpected keyword",
        ],
        fix="Call `xm.get_xla_supported_devices()` with no argument, "
        "on every host: `tpu-ray exec --slice S script.py`.",
    ),
    Signature(
        Cause.UNSUPPORTED_CALL,
        Role.CAUSE,
        "torch_xla can't answer a per-device query here: SPMD has one virtual device, "
        "and the CPU client keeps no memory figures.",
        [
            "Unknown device SPMD:",
            "Check failed: ... spmd_device_str",
            "MemoryInfo not supported for SPMD",
            "GetMemoryInfo {not implemented|is not supported|not supported}",
            "GetAllocatorStats {is not supported|not implemented}",
            "in get_memory_info ... {UNIMPLEMENTED|Check failed|not implemented}",
        ],
        fix="For memory, call `tpu_ray.device_memory()` instead of `xm.get_memory_info`, "
        "or run `tpu-ray memory --slice S`. "
        "For the devices, call `xr.global_runtime_device_attributes()`.",
    ),
    Signature(
        Cause.UNSUPPORTED_CALL,
        Role.CAUSE,
        "The runtime was started before a call that has to come first.",
        [
            "Runtime is already initialized. Do not use the XLA device",
            "spawn ... Runtime {is |}already initialized",
            "Can't change device type after XLA runtime is initialized",
            "Accelerator should only be initialized inside your training function",
            "config should be updated before backends are initialized",
            "jax.distributed.initialize() must be called before",
            "distributed.initialize should only be called once",
            "Cannot replicate if number of devices",
            "Check failed: ... InitializeComputationClient() can only be called once",
        ],
        fix="Call `torch_xla.launch` or `jax.distributed.initialize()` once, "
        "before anything uses a device, imports included. In a notebook, restart the kernel first.",
        alternatives=(Cause.USER_ERROR,),
    ),
    Signature(
        Cause.UNSUPPORTED_CALL,
        Role.CAUSE,
        "torch_xla has removed this call.",
        [
            "AttributeError: module torch_xla ... has no attribute {xrt_world_size|get_ordinal}",
        ],
        fix="Use `xr.world_size()` for xrt_world_size and `xr.global_ordinal()` for get_ordinal, "
        "after `import torch_xla.runtime as xr`.",
        alternatives=(Cause.VERSION_MISMATCH,),
    ),
    Signature(
        Cause.UNSUPPORTED_CALL,
        Role.CAUSE,
        "This needs torch_xla's SPMD mode, which is off.",
        ["Please enable SPMD via"],
        fix="Turn SPMD on: call `torch_xla.runtime.use_spmd()` before anything uses a device, or set `XLA_USE_SPMD=1`.",
    ),
    Signature(
        Cause.UNSUPPORTED_CALL,
        Role.CAUSE,
        "torch_xla.launch starts a process for every chip, or only one.",
        ["Error: Unsupported nprocs"],
        fix="Leave `nprocs` out. To use fewer chips, set `TPU_VISIBLE_CHIPS`.",
    ),
    Signature(
        Cause.UNSUPPORTED_CALL,
        Role.CAUSE,
        "This call doesn't work with this backend or mode.",
        [
            "XLA backend is not supported with SPMD",
            "Error: ... {is not supported|not supported|cannot be used} {with|in|under|for} SPMD",
            "Multiprocess computations aren't implemented",
            "Error: ... {not implemented for PJRT|only implemented for PJRT}",
            "{RuntimeError|Bad StatusOr access|ValueError}: UNIMPLEMENTED:",
        ],
    ),
)
