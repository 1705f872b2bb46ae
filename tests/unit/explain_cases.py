"""Error messages as programs print them, with model-labelled causes."""

from tpu_ray.core.errors import Cause

ERRORS = {
    Cause.HOST_MISSING: [
        "UserWarning: TPU backend initialization is taking more than 90.0 seconds.",
        "XlaRuntimeError: DEADLINE_EXCEEDED: Barrier timed out. Barrier_id: PjRT_Client_Connect. Timed out task names:",
        "Original error: DEADLINE_EXCEEDED: Barrier timed out. Id: [Init]Wait_for_all_tasks_to_register::0.",
        "(raylet) There are tasks with infeasible resource requests that cannot be scheduled.",
        "torch.distributed.DistStoreError: Timed out after 901 seconds waiting for clients. 3/4 clients joined.",
    ],
    Cause.SLICE_BUSY: [
        "TimeoutError: Failed to reserve TPU head for slice with shape: v4-32 after 100 seconds.",
        "Warning: The following resource request cannot be scheduled right now: {'TPU': 4.0}.",
        "0/5 nodes are available: 4 Insufficient google.com/tpu.",
    ],
    Cause.NO_CAPACITY: [
        "HttpError 429: Quota limit 'TPUV5sLitepodPerProjectPerZoneForTPUAPI' has been exceeded. Limit: 16 in zone a.",
        'ERROR: (gcloud.compute.tpus.tpu-vm.create) {"code": 8, "message": "There is no more capacity in the zone"}',
    ],
    Cause.NO_TPU_DRIVER: [
        "XlaRuntimeError: UNAVAILABLE: No TPU Platform available.",
        "jaxlib.xla_extension.XlaRuntimeError: NOT_FOUND: No ba16c7433 device found.",
        "Unable to initialize backend 'tpu': UNKNOWN: TPU initialization failed: No jellyfish device found.",
        "TPU initialization failed: open(/dev/vfio/vfio): No such file or directory",
    ],
    Cause.DEVICE_BUSY: [
        "TPU initialization failed: open(/dev/accel3): Operation not permitted; Couldn't open device: /dev/accel3",
        "OSError: [Errno 16] Device or resource busy: '/dev/vfio/2'",
        "RuntimeError: ABORTED: Internal error when accessing libtpu multi-process lockfile.",
        "ABORTED: The TPU is already in use by another process probably owned by another user.",
    ],
    Cause.VERSION_MISMATCH: [
        "ERROR: Unknown command line flag 'xla_tpu_use_enhanced_launch_barrier'",
        "RuntimeError: jaxlib is version 0.4.20, but this version of jax requires version >= 0.4.27.",
        "ValueError: Failed to deserialize the Mosaic module: INTERNAL: Unsupported version: expected <= 7 but got 8",
        "F tpu_executor_init_fns.inc:110] TpuTransferManager_ReadDynamicShapes not available in this library.",
        "ImportError: /env/_XLAC.cpython-312-x86_64-linux-gnu.so: undefined symbol: _ZN5torch4lazy13MetricFnValueEd",
        "RuntimeError: Version mismatch: The cluster was started with:",
        "AttributeError: 'google._upb._message.FieldDescriptor' object has no attribute 'label'",
    ],
    Cause.BAD_ENVIRONMENT: [
        "RuntimeError: computation_client.cc:273 : Missing XLA configuration",
        "TPU initialization failed: Invalid --deepsea_slice_builder_worker_addresses specified.",
        "F parse_flags_from_env.cc:225] Unknown flags in XLA_FLAGS: --xla_tpu_fast",
        "ERROR: Unknown command line flag 'xla_tpu_mine'",
        "ERROR: No matching distribution found for torch_xla==2.99",
        "ConnectionError: HTTPConnectionPool(host='metadata.google.internal', port=80): Max retries exceeded",
        "ValueError: coordinator_address should be defined.",
        "RuntimeError: Unable to initialize backend 'tpu': INTERNAL: Failed to open libtpu.so: no such file",
        "HTTPError: 404 Client Error: Not Found for url: http://metadata/computeMetadata/v1/instance/attributes/tpu-env",
    ],
    Cause.NETWORK_BLOCKED: [
        "RuntimeError: Bad StatusOr access: INTERNAL: Failed to establish SliceBuilder grpc channel to 10.0.0.5:8471.",
        "Failed to connect to client mesh master: worker-0:8477",
        "torch.distributed.DistNetworkError: The client socket has timed out after 60s while trying to connect",
    ],
    Cause.TOPOLOGY_UNAVAILABLE: [
        "jax.errors.JaxRuntimeError: INTERNAL: Failed to get global TPU topology.",
        "INTERNAL: Mesh build was incomplete, unassigned nodes 4, 5",
    ],
    Cause.CPU_FALLBACK: [
        "A Google TPU may be present on this machine, but either a TPU-enabled jaxlib or libtpu is not installed.",
        "WARNING:root:Defaulting to PJRT_DEVICE=CPU",
    ],
    Cause.HOSTS_INDEPENDENT: ["RuntimeError: Distributed JAX not initialized."],
    Cause.PROGRAM_MISMATCH: [
        "AssertionError: sync_global_devices name mismatch ('save_10'). Expected: 1; got: 2.",
        "Megascale detects a hang that is likely caused by inconsistent launch order across workers.",
        "[enforce fail at gloo/transport/tcp/pair.cc:456] op.preamble.length <= op.nbytes. 64 vs 8",
    ],
    Cause.HOST_STALLED: [
        "Megascale detects a hang that is likely caused by data input stall on the following hosts.",
        "The following ranks have not joined the collective operation: [2]",
    ],
    Cause.HOST_CRASHED: [
        "Fatal Python error: Segmentation fault",
        "INTERNAL: Core halted unexpectedly: no debugging message found for this tag:pc",
        "*** SIGSEGV (@(nil)), see gl__________41#s15 received by PID 11743 (TID 12350) on cpu 17; stack trace: ***",
        "Worker unexpectedly exits with a connection error code 2. End of file. There are some potential root causes. "
        "(1) The process is killed by SIGKILL by OOM killer due to high memory usage. (2) ray stop --force is called.",
    ],
    Cause.HOST_LOST: [
        "The node with node id: 3f has been marked dead because the detector has missed too many heartbeats from it. "
        "This can happen when a (1) raylet crashes unexpectedly (OOM, preempted node, etc.)",
        "The actor died unexpectedly before finishing this task. Worker exit detail: Owner's node has crashed.",
        "ray.exceptions.OwnerDiedError: Failed to retrieve object 5f.",
        "Exception in device=TPU:5: Aborted: Session f2e012c73a7016d0 is not found.",
    ],
    Cause.PREEMPTED: [
        "The actor died because its node has died. Node Id: 3f the actor's node was preempted: spot",
        "Pod was terminated in response to imminent node shutdown.",
        "I0101 00:00:01 preemption_sync_manager.cc:140] Received preemption notice with death_time 2026-01-01",
    ],
    Cause.USER_ERROR: ["ValueError: Number of devices 1 must equal the product of mesh_shape (1, 8)"],
    Cause.UNSUPPORTED_CALL: [
        "RuntimeError: ./torch_xla/csrc/runtime/pjrt_computation_client.h:137 : GetMemoryInfo not implemented",
        "AttributeError: module 'torch_xla.core.xla_model' has no attribute 'xrt_world_size'",
        "RuntimeError: Runtime is already initialized. Do not use the XLA device before calling xmp.spawn.",
        "JaxRuntimeError: INTERNAL: Mosaic failed to compile TPU kernel: unsupported shape cast",
        "NotImplementedError: Mosaic kernels cannot be automatically partitioned.",
        "INVALID_ARGUMENT: Element type F64 is not supported on TPU.",
        "RuntimeError: Closing over jax.Array that spans non-addressable (non process local) devices is not allowed.",
        "AssertionError: XLA backend is not supported with SPMD. Please use a CPU process group instead.",
    ],
    Cause.HBM_EXHAUSTED: [
        "RESOURCE_EXHAUSTED: Error loading program 'jit_step': Attempting to reserve 6.14G at the bottom of memory.",
        "Ran out of memory on HBM, the total memory required for HLO temporaries (40G) exceeds available HBM (31G).",
        "XLA:TPU compile permanent error. Ran out of memory in memory space vmem. Used 32.42M of 16.00M vmem.",
    ],
    Cause.HOST_MEMORY_EXHAUSTED: [
        "ray.exceptions.OutOfMemoryError: Task was killed due to the node running low on memory.",
        "numpy._core._exceptions._ArrayMemoryError: Unable to allocate 745. GiB for an array",
        "kernel: Out of memory: Killed process 4242 (python3)",
        "terminate called after throwing an instance of 'std::bad_alloc'",
    ],
    Cause.STORAGE_NOT_SHARED: [
        "FileNotFoundError: [Errno 2] No such file or directory: '/home/a/ckpt/5.orbax-checkpoint-tmp-0/default'",
        "ValueError: [process_index=2] Timed out waiting for array_metadatas base directory creation: /ckpt/5",
    ],
    Cause.STORAGE_ERROR: [
        "OSError: [Errno 28] No space left on device: '/mnt/run/model.pt'",
        "OSError: [Errno 5] Input/output error",
        "ValueError: PERMISSION_DENIED: a@b.iam.gserviceaccount.com does not have storage.objects.get access",
    ],
    Cause.DIVERGED: [
        "FloatingPointError: invalid value (nan) encountered in jit(step)",
        "diverged: the loss is nan at step 27",
        "epoch 1 step 50, lr: 0.0001, loss: nan",
    ],
    Cause.DATA_MISMATCH: [
        "AssertionError: <class 'numpy.ndarray'> passed to device_put is not the same on each process.",
        "step 21 has got another batch than the first time, so data may be repeated or skipped from here on",
        "hosts 0-1 share the rows 0-7 of step 1, but have loaded different data for them",
    ],
    Cause.HARDWARE_FAULT: [
        "INTERNAL: TPU encountered a HardwareFatalError",
        "Data link layer on the following ICI link(s) has unexpectedly gone down: 2.",
        "Detected failure SLICE_FAILURE_CHIP_DRIVER_ERROR in session e6c885828b538167",
    ],
    Cause.PEER_FAILED: [
        "jax.errors.JaxRuntimeError: UNKNOWN: Gloo all-reduce failed: [external/gloo/gloo/transport/tcp/pair.cc:547] "
        "Connection closed by peer [127.0.0.1]:4242",
        "ValueError: UNKNOWN: Gloo context initialization failed: DEADLINE_EXCEEDED: GetKeyValue() timed out",
        "RuntimeError: [gloo/transport/tcp/pair.cc:525] Read error [127.0.0.1]:4242: Connection reset",
        "RuntimeError: [gloo/transport/tcp/unbound_buffer.cc:81] Timed out waiting 30000ms for recv operation",
        "F0929 17:42:48 client.h:77] Terminating process because the JAX distributed service detected fatal errors. "
        "Either the leader task was preempted/died/restarted unexpectedly or this task is experiencing network issues.",
        "UNAVAILABLE: Task /job:jax_worker/replica:0/task:37 heartbeat timeout. This indicates that the remote task "
        "has failed, got preempted, or crashed unexpectedly.",
        "Shutdown barrier in coordination service has failed:",
        "XlaRuntimeError: DEADLINE_EXCEEDED: Barrier timed out. Id: async_write_complete.7",
        "TimeoutError: Timed out while waiting for async_commit_complete barrier.",
        "Lost connection to the SliceBuilder controller task (normally worker task 0).",
        "Detected failure SLICE_FAILURE_SW_INJECT_ERROR in session 5a",
    ],
    Cause.UNKNOWN: [
        "RuntimeError: Bad StatusOr access: INTERNAL: Error code: 13",
    ],
}

NOISE = [
    "Could not open any log file: Permission denied",
    "WARNING:root:libtpu.so and TPU device found. Setting PJRT_DEVICE=TPU.",
    "INFO:jax._src.xla_bridge:Unable to initialize backend 'tpu': INTERNAL: Failed to open libtpu.so: libtpu.so: "
    "cannot open shared object file: No such file or directory",
    "INFO:jax._src.xla_bridge:Unable to initialize backend 'rocm': module 'jaxlib.xla_extension' has no attribute 'G'",
    "W dso_loader.cc:64] Could not load dynamic library 'libcudart.so.11.0'; dlerror: cannot open shared object file",
    "E0000 00:00:01 common_lib.cc:612] Could not set metric server port: INVALID_ARGUMENT: Could not find "
    "SliceBuilder port 8471 in any of the 0 ports provided in `tpu_process_addresses`=local",
    "I0000 pjrt_api.cc:146] The PJRT plugin has PJRT API version 0.46. The framework PJRT API version is 0.46.",
    "I0000 00:00:01 agent.cc:1] Polling for error from coordination service. This is a long-running RPC.",
    "I0000 00:00:01 service.cc:1] Shutdown barrier in coordination service has passed.",
    "I0000 00:00:01 sync.cc:1] Cancelled call to retrieve preemption notice. This is expected upon program shutdown.",
    "INFO:absl:Creating tmp directory /ckpt/140.orbax-checkpoint-tmp-16",
    "[Gloo] Rank 0 is connected to 3 peer ranks. Expected number of connected peer ranks is : 3",
    "WARNING:urllib3:Retrying after ConnectionResetError: [Errno 104] Connection reset by peer",
    "preempted: false",
    "step 137 loss 2.31",
]

EVERY_ERROR = [(cause, text) for cause, texts in ERRORS.items() for text in texts]


def traceback(exception, source="step()", function="main", inside=()):
    """`inside` names the installed package of each further frame."""
    frames = [f'  File "train.py", line 7, in {function}\n    {source}\n']
    frames += [f'  File "/env/site-packages/{package}/a.py", line 1, in f\n    g()\n' for package in inside]
    return f"Traceback (most recent call last):\n{''.join(frames)}{exception}\n"


def prefixed(prefix, text):
    return "".join(prefix + line for line in text.splitlines(keepends=True))
