"""Exceptions that match no known error, fixes that follow the log, and what the evidence keeps. Live and in a log."""

import pytest

from tests.unit.explain_cases import prefixed, traceback
from tests.unit.test_explain import BUSY, CHAIN, causes, explained
from tests.unit.test_storage_errors import CAUSED
from tpu_ray.core.errors import Cause
from tpu_ray.core.messages import Raised
from tpu_ray.diagnosis.failure import diagnose_failure

ABORT = "*** SIGABRT received by PID 9 (TID 9) on cpu 4 from PID 9; stack trace: ***"
REFUSED = traceback("ConnectionRefusedError: [Errno 111] Connection refused")
WRAPPED = CAUSED + traceback("RuntimeError: the job failed")


def live(text):
    return diagnose_failure(1, Raised(text.strip().splitlines()[-1], text), "train")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (traceback("RuntimeError: mine"), "user_error"),
        (traceback("ValueError: axis 3 is out of bounds", inside=["jax"]), "user_error"),
        (traceback("RuntimeError: mat1 and mat2 shapes cannot be multiplied", inside=["torch"]), "user_error"),
        (traceback("ModuleNotFoundError: No module named 'mine'"), "user_error"),
        (traceback("ModuleNotFoundError: No module named 'sentencepiece'", inside=["transformers"]), "bad_environment"),
        (traceback("TypeError: f() got an unexpected keyword argument 'a'"), "user_error"),
        (traceback("TypeError: f() got an unexpected keyword argument 'a'", inside=["flax"]), "version_mismatch"),
        (traceback("RuntimeError: something odd", inside=["orbax"]), "unknown"),
        (traceback("NotImplementedError: no rule for sort", inside=["jax"]), "unsupported_call"),
        (traceback("NotImplementedError"), "user_error"),
        (traceback("jax.errors.JaxRuntimeError: INVALID_ARGUMENT: something odd"), "unknown"),
        (traceback("RuntimeError: a.cpp:12 : Check failed: rank < 5"), "unknown"),
        (traceback("AssertionError", inside=["jax"]), "unknown"),
        (traceback("jax.errors.JaxRuntimeError: INTERNAL: something odd"), "unknown"),
        (traceback("google.api_core.exceptions.Forbidden: 403 GET https://a/b") + WRAPPED, "storage_error"),
        (traceback("gcsfs.retry.HttpError: slow down, 429"), "storage_error"),
        (
            traceback("OSError: [Errno 28] No space left on device") + CHAIN + traceback("ValueError: a"),
            "storage_error",
        ),
        (traceback("Gone: the node was preempted") + WRAPPED, "preempted"),
        (REFUSED, "storage_error"),
        (REFUSED + CHAIN + traceback("NameError: retry"), "user_error"),
    ],
)
def test_the_code_is_blamed_only_on_evidence(text, cause):
    assert (causes(text)[0], live(text).cause) == (cause, cause)


@pytest.mark.parametrize(("status", "is_permanent"), [("INTERNAL", True), ("UNAVAILABLE", False)])
def test_an_unknown_error_is_tried_again_only_if_its_status_may_pass(status, is_permanent):
    assert live(traceback(f"JaxRuntimeError: {status}: odd")).permanent is is_permanent


def test_an_exit_status_is_the_scripts_own():
    assert live(traceback("SystemExit: 3")).cause is Cause.USER_ERROR


@pytest.mark.parametrize(
    "prefix", ["E   ", "ERROR 04-29 13:23:34 [core.py:396] ", "E0101 10:00:00.1 7 a.py:9] Failed: "]
)
def test_an_exception_counts_behind_the_prefix_of_an_error(prefix):
    assert causes(f"{prefix}KeyError: 'lr'") == [Cause.USER_ERROR]


@pytest.mark.parametrize(
    ("lines", "words"),
    [
        (["F0000 00:00:01 a.cc:4] Core halted unexpectedly", ABORT], "Core halted"),
        (["F0000 00:00:01 a.cc:4] Check failed: rank < 5", ABORT], "rank < 5"),
        (["F0000 00:00:01 a.cc:4] Check failed: rank < 5", *["step"] * 50, ABORT], "SIGABRT"),
        (["step 4 loss: nan", ABORT], "SIGABRT"),
        ([REFUSED, BUSY], "already in use"),
        ([REFUSED, "TPU backend initialization is taking more than 60.0 seconds"], "taking more"),
    ],
)
def test_a_generic_line_gives_way_to_a_specific_one(lines, words):
    assert words in explained(*lines)[0].evidence


def test_what_a_harmless_warning_quotes_is_no_cause_and_hides_none():
    warnings = [
        "W a.cc:170] Failed to retrieve preemption notice from coordination service: UNAVAILABLE: Socket closed",
        "Additional GRPC error information while calling /tensorflow.CoordinationService/GetKeyValue:",
        "UserWarning: Error writing persistent compilation cache entry: a@b does not have storage.objects.create",
    ]
    [found] = explained(*warnings)
    assert (found.cause, "healthy run" in found.summary) == (Cause.UNKNOWN, True)
    assert causes(*warnings, traceback("KeyError: 1")) == [Cause.USER_ERROR]


@pytest.mark.parametrize(
    ("error", "words"),
    [
        ("Ran out of memory in memory space vmem. Used 65.05M of 64.00M vmem.", "under 64M"),
        ("exceeded scoped vmem limit. Scoped allocation with size 70.50M and limit 64.00M", "limit_kib=73728"),
        ("Ran out of memory in memory space smem.", "scalar operands"),
        ("Ran out of memory in memory space hbm. Used 40G of 30.75G hbm.\n  arguments 32.1G", "will hardly help"),
        ("Ran out of memory in memory space hbm. Used 40G of 30.75G hbm.\n  arguments 2.1G", "Lower `batch_size`"),
        ("Attempting to reserve 11.3G at the bottom. That was not possible. There are 12.1G free", "not in one piece"),
        ("Attempting to allocate 196.00M. That was not possible. There are 134.44M free.", "whole on one chip"),
        ("OSError: Forbidden: me@p.com does not have storage.objects.create access", "Grant me@p.com a role"),
        ("OSError: Forbidden: Provided scope(s) are not authorized", "--scopes"),
        ("HttpError: The object exceeded the rate limit for object mutation operations, 429", "one host alone"),
        ("AssertionError: Please enable SPMD via `torch_xla.runtime.use_spmd()`", "Turn SPMD on"),
    ],
)
def test_a_fix_follows_what_the_error_says(error, words):
    assert words in explained(traceback(error))[0].fix
    assert words in live(traceback(error)).fix


def test_trimming_keeps_the_users_line_and_the_sentence_that_explains():
    error = "ValueError: bad shapes.\nThe batch must come first.\n" + "[0.5 0.25]\n" * 900
    text = traceback(error, source="loss = step(batch)", inside=["jax"] * 200)
    text = text.replace(
        "last):\n", "last):\n" + '  File "/env/site-packages/absl/app.py", line 1, in run\n    f()\n' * 40
    )
    for found in (live(text), explained(text)[0], explained(prefixed("[rank0]: ", text))[0]):
        assert all(words in str(found) for words in ('"train.py", line 7', "step(batch)", "must come first"))
        assert len(str(found).splitlines()) < 40


def test_a_notebooks_traceback_is_read_like_any_other():
    lines = ["Cell In[3], line 5", "----> 5 train()", "File /env/site-packages/orbax/a.py:9, in save(self)", "Odd"]
    assert "orbax raised" in explained(*lines[:-1], "RuntimeError: odd")[0].summary
    assert causes(*lines[:2], "RuntimeError: odd") == [Cause.USER_ERROR]
