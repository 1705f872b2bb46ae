"""The cause and the fix for each kind of error, and what must not be taken for one."""

import pytest

from tests.unit.explain_cases import NOISE, traceback
from tests.unit.test_explain import SECONDARY, causes, explained
from tests.unit.test_explain_exceptions import live

X64 = "UNIMPLEMENTED: While rewriting computation to not contain X64 element types, XLA encountered an HLO: %a = "
UNREACHABLE = "UNAVAILABLE: failed to connect to all addresses"
RETRIED = "All 10 retry attempts failed. The last failure: Error executing an HTTP request: HTTP response code 503"
KINDS = {
    "unsupported_call": [
        ("RuntimeError: PyTorch is not linked with support for xla devices", "Skip that call"),
        ("AssertionError: Torch not compiled with CUDA enabled", "Skip that call"),
        ("RuntimeError: Attempted to access the data pointer on an invalid python storage.", "to the CPU"),
        ("AttributeError: module 'torch' has no attribute 'xla'", "torch_xla.utils.checkpoint"),
        (X64 + "c64[8] all-reduce(%b)", "x.real"),
        (X64 + "f64[8] abs(c128[8] %b)", "jax_enable_x64"),
        ("NotImplementedError: Unimplemented primitive in Pallas TPU lowering: dynamic_slice", "index the ref"),
        ("ValueError: Can only store scalars to SMEM", "scalars in SMEM"),
        ("ValueError: Only interpret mode is supported on CPU backend.", "interpret=True"),
        ("xla.HloModuleProto exceeded maximum protobuf size of 2GB", "as arguments"),
        ("RuntimeError: Can't change device type after XLA runtime is initialized", "before anything"),
    ],
    "bad_environment": [
        ("ERROR: (gcloud.compute.tpus.tpu-vm.create) PERMISSION_DENIED: no", "gcloud config"),
        ("ray.exceptions.RuntimeEnvSetupError: Failed to set up runtime environment.", "runtime_env_setup"),
        ("error: metadata-generation-failed", "has a wheel"),
        ("ERROR: ResolutionImpossible", "pins"),
        ("I0000 common_lib.cc:1] Failed to fetch URL on try 1 out of 6: (http status: 404)", "TPU VM itself"),
        ("OSError: You are trying to access a gated repo.", "HF_TOKEN"),
        ("OSError: [Errno 24] Too many open files", "ulimit"),
        ("ValueError: Please provide a TPU Name to connect to.", "tpu='local'"),
        ("RuntimeError: The server socket has failed to listen on any local network address.", "MASTER_PORT"),
        ("ERROR: (gcloud.compute.tpus.tpu-vm.ssh) NOT_FOUND: Resource 'a' was not found", "the zone"),
        ("me@10.0.0.2: Permission denied (publickey).", "ssh-add"),
        ("E: Could not get lock /var/lib/dpkg/lock-frontend", "Wait"),
        ("trainer-0   0/1   ImagePullBackOff", "image's name"),
        ("ConnectionError: Could not find any running Ray instance.", "RAY_ADDRESS"),
        ("ModuleNotFoundError: No module named 'flax'", "Install"),
        ("ImportError: Tokenizer requires the SentencePiece library but it was not found", "Install"),
    ],
    "version_mismatch": [
        ("AttributeError: Unrecognized config option: jax_a", "made for"),
        ("_pickle.UnpicklingError: Weights only load failed.", "if you trust"),
        ("ValueError: numpy.dtype size changed, may indicate binary incompatibility", "numpy<2"),
        ("RuntimeError: operator torchvision::nms does not exist", "matched set"),
        ("ValueError: model type `a` but Transformers does not recognize this architecture.", "made for"),
    ],
    "user_error": [
        ("ValueError: Checkpoint path should be absolute. Got a", "absolute path"),
        ("ValueError: Requested shape: (4,) is not compatible with the stored shape: (8,).", "saved with"),
        ("ValueError: Found incomplete checkpoint at /a/5.", "wait_until_finished"),
        ("RuntimeError: with_sharding_constraint requires a non-empty mesh in context", "set_mesh"),
        ("ValueError: The spec can only refer to Auto axes of the mesh.", "axis_types"),
    ],
    "hbm_exhausted": [
        ("     Allocation type: scoped", "smaller blocks"),
        ("     Allocation type: HLO temp", "batch_size"),
        ("ValueError: No available memory for the cache blocks.", "--max-model-len"),
    ],
    "storage_error": [
        ("ValueError: DATA_LOSS: Error reading a", "damaged"),
        ("AccessDeniedException: 403 Access denied.", "Access is refused"),
        (RETRIED, "overloaded"),
        ("RuntimeError: PytorchStreamReader failed reading zip archive", "damaged"),
    ],
    "network_blocked": [
        ("OSError: We couldn't connect to 'https://huggingface.co' to load the files", "NAT"),
        (UNREACHABLE, "should listen"),
        ("ssh: connect to host 10.0.0.2 port 22: Connection timed out", "port 22"),
    ],
    "peer_failed": [
        (f"WatchTasksAsync failed for task 1: {UNREACHABLE}", "failed first"),
        ("Task /job:jax_worker/replica:0/task:5 heartbeat timeout. This indicates", "process 5 first"),
        ("Barrier timed out. Timed out task names:\n/job:a/replica:0/task:6\n/job:a/replica:0/task:2", "process 2, 6"),
    ],
    "host_missing": [("0/3 nodes are available: 3 node(s) didn't match Pod's node affinity/selector.", "topology")],
    "no_capacity": [("state: WAITING_FOR_RESOURCES", "queue")],
    "no_tpu_driver": [("TPU initialization failed: No ba16c7433 device found.", "libtpu may be older")],
    "host_lost": [("tensorflow.python.framework.errors_impl.UnavailableError: Socket closed", "is gone")],
    "unknown": [
        ("ray.exceptions.GetTimeoutError: Get timed out: some object(s) not ready.", "pending"),
        ("RuntimeError: Engine core initialization failed. See root cause above.", "EngineCore"),
        ("tcmalloc: large alloc 2147483648 bytes", "Nothing"),
    ],
}


@pytest.mark.parametrize(("cause", "text", "words"), [(cause, *case) for cause in KINDS for case in KINDS[cause]])
def test_a_kind_has_its_cause_and_fix(cause, text, words):
    found = explained(*NOISE, text)[0]
    assert (found.cause, words in found.fix) == (cause, True)


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        ("/opt/vllm/vllm/worker.py", "unknown"),
        ("/opt/transformers/src/transformers/trainer.py", "unknown"),
        ("tpu_inference/runner/a.py", "unknown"),
        ("/opt/jax/_src/api.py", "unknown"),
        ("/opt/vllm/examples/chat.py", "user_error"),
        ("/home/ray/project/train.py", "user_error"),
        ("/home/me/jax/train.py", "user_error"),
    ],
)
def test_a_checkout_of_a_library_is_not_the_users_code(file, cause):
    text = traceback("RuntimeError: odd").replace("train.py", file)
    assert (causes(text)[0], live(text).cause) == (cause, cause)


def test_a_name_that_a_library_lacks_is_a_typo_only_when_live_and_in_the_users_file():
    error = "ImportError: cannot import name 'optim' from 'flax' (/env/flax/__init__.py)"
    assert (causes(traceback(error))[0], live(traceback(error)).cause) == ("version_mismatch", "user_error")
    assert live(traceback(error, inside=["t5x"])).cause == "version_mismatch"


def test_what_a_library_refuses_on_a_tpu_is_not_the_users_error():
    text = traceback("ValueError: awq quantization is currently not supported in tpu.", inside=["vllm"])
    assert causes(text) == ["unsupported_call"]


@pytest.mark.parametrize(
    ("error", "is_permanent"), [(f"RuntimeError: {RETRIED}", False), ("EOFError: Compressed file ended before", True)]
)
def test_a_failing_bucket_may_pass_and_a_damaged_file_will_not(error, is_permanent):
    found = live(traceback(error))
    assert (found.cause, found.permanent) == ("storage_error", is_permanent)


def test_a_vague_line_neither_outranks_nor_hides_an_error():
    assert causes(UNREACHABLE, SECONDARY)[0] == "peer_failed"
    assert live(traceback(f"JaxRuntimeError: {UNREACHABLE}")).cause == "peer_failed"
    assert causes("tcmalloc: large alloc 2147483648 bytes", "Killed") == ["host_memory_exhausted"]
