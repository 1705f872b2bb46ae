import io
import re
from pathlib import Path

import pytest

from pipelines.validation import SPELLINGS
from tests.unit.explain_cases import ERRORS, EVERY_ERROR, NOISE, prefixed, traceback
from tpu_ray.core.errors import Cause, Diagnosis, GangError
from tpu_ray.core.settings import OPTION_SPELLINGS, use_spellings
from tpu_ray.diagnosis.explain import explain
from tpu_ray.diagnosis.known_errors import SIGNATURES
from tpu_ray.diagnosis.known_errors.fixes import FIXES
from tpu_ray.diagnosis.signatures import recognise

SECONDARY = ERRORS[Cause.PEER_FAILED][0]
BUSY = ERRORS[Cause.DEVICE_BUSY][-1]
TOPOLOGY = ERRORS[Cause.TOPOLOGY_UNAVAILABLE][0]
SEGFAULT = "Fatal Python error: Segmentation fault"
CHAIN = "\nDuring handling of the above exception, another exception occurred:\n\n"
PAGE = Path(__file__).parents[2] / "docs" / "troubleshooting.md"


def explained(*lines):
    return explain(io.BytesIO("\n".join(lines).encode()))


def causes(*lines):
    return [finding.cause for finding in explained(*lines)]


@pytest.mark.parametrize(("cause", "text"), EVERY_ERROR)
def test_an_error_is_named_alone_and_amid_noise(cause, text):
    assert causes(text)[0] is cause
    assert causes(*NOISE, text, *NOISE) == causes(text)


@pytest.mark.parametrize("text", ["", *NOISE])
def test_noise_is_never_a_cause(text):
    assert causes(text) == [Cause.UNKNOWN]
    assert recognise(text) is None


@pytest.mark.parametrize("secondary", ERRORS[Cause.PEER_FAILED])
def test_a_survivor_is_never_blamed(secondary):
    slow_start = ERRORS[Cause.HOST_MISSING][0]
    for text in (
        secondary,
        traceback(secondary),
        f"{slow_start}\n{secondary}\nFatal Python error: Aborted",
        traceback(secondary) + CHAIN + traceback("RuntimeError: the step failed"),
        f"{secondary}\n" + traceback("ValueError: no result"),
    ):
        assert recognise(text).cause is Cause.PEER_FAILED, text


@pytest.mark.parametrize("text", [ERRORS[Cause.HOST_MISSING][1], ERRORS[Cause.HARDWARE_FAULT][-1]])
def test_a_complaint_about_other_hosts_is_an_echo_when_live(text):
    assert recognise(text).cause is Cause.PEER_FAILED


@pytest.mark.parametrize(
    "text",
    [
        traceback("paramiko.SSHException: Socket closed"),
        traceback(
            'grpc._channel._InactiveRpcError: <RPC that terminated with:\n\tdetails = "Socket closed"'
            '\n\tdebug_error_string = "UNKNOWN:Error received from peer {grpc_message:"Socket closed", grpc_status:14}"'
        ),
        traceback("TypeError: slice indices must be integers or None or have an __index__ method"),
        traceback("NameError: name 'log' is not defined", source='log("Failed to get global TPU topology")'),
        traceback("OSError: [Errno 16] Device or resource busy: '/mnt/data'"),
        traceback("__main__.Boom: on purpose"),
        traceback("StopIteration"),
        "INFO:absl:Saving to /c/1.orbax-checkpoint-tmp\n" + traceback("OSError: No such file or directory: 'a.txt'"),
        traceback("KeyError: 'loss'") + ERRORS[Cause.PEER_FAILED][6],
        ERRORS[Cause.HOST_MISSING][0] + "\n" + traceback("KeyError: 'loss'"),
        prefixed("ERROR 04-29 13:23:34 [core.py:396] ", traceback("KeyError: 1", source="f('Barrier timed out')")),
    ],
)
def test_an_ordinary_exception_is_the_users(text):
    assert recognise(text) is None
    assert causes(text)[0] is Cause.USER_ERROR


def test_a_missing_name_is_a_typo_when_live_and_may_be_either_in_a_log():
    text = traceback("AttributeError: module 'jax.random' has no attribute 'KeyArray'")
    assert recognise(text) is None
    assert causes(text) == [Cause.VERSION_MISMATCH]
    assert Cause.USER_ERROR in explained(text)[0].alternatives


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (traceback("MemoryError"), Cause.HOST_MEMORY_EXHAUSTED),
        ("step 3\nKilled\n", Cause.HOST_MEMORY_EXHAUSTED),
        (traceback(ERRORS[Cause.HBM_EXHAUSTED][0]), Cause.HBM_EXHAUSTED),
        (traceback("TypeError: slice indices must be", function="get_xla_supported_devices"), Cause.UNSUPPORTED_CALL),
        (traceback("KeyboardInterrupt", function="make_tpu_client"), Cause.HOST_MISSING),
        (f'{SEGFAULT}\n\nCurrent thread 0x7f:\n  File "a.py", line 3 in main\nAborted\n', Cause.HOST_CRASHED),
    ],
)
def test_a_traceback_is_read_as_a_whole(text, cause):
    assert recognise(text).cause is cause
    assert causes(text) == [cause]


@pytest.mark.parametrize(
    "text", [traceback("KeyboardInterrupt"), "Exception ignored in: <function f>\n" + traceback("TypeError: x")]
)
def test_an_interrupt_or_an_ignored_exception_is_not_the_users_error(text):
    assert causes(text) == [Cause.UNKNOWN]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([SECONDARY, BUSY], [Cause.DEVICE_BUSY, Cause.PEER_FAILED]),
        ([ERRORS[Cause.CPU_FALLBACK][0], BUSY], [Cause.DEVICE_BUSY, Cause.CPU_FALLBACK]),
        ([SECONDARY, traceback("KeyError: 1")], [Cause.USER_ERROR, Cause.PEER_FAILED]),
        ([SEGFAULT, SECONDARY], [Cause.HOST_CRASHED, Cause.PEER_FAILED]),
        ([SECONDARY, SEGFAULT], [Cause.PEER_FAILED, Cause.HOST_CRASHED]),
        ([traceback("ConnectionError: wandb"), TOPOLOGY], [Cause.TOPOLOGY_UNAVAILABLE, Cause.STORAGE_ERROR]),
        ([traceback("KeyError: 1"), TOPOLOGY], [Cause.TOPOLOGY_UNAVAILABLE, Cause.USER_ERROR]),
        (["[host 1] KeyError: 1", f"[host 0] {TOPOLOGY}"], [Cause.USER_ERROR, Cause.TOPOLOGY_UNAVAILABLE]),
    ],
)
def test_the_first_cause_comes_first(lines, expected):
    assert causes(*lines) == expected


def test_only_the_host_that_failed_first_is_named():
    crash, secondary = explained(
        f"[host 0] {SECONDARY}", f"[host 0] {SEGFAULT}", f"[host 2] {SEGFAULT}", f"[host 3] {SECONDARY}"
    )
    assert (crash.cause, crash.hosts) == (Cause.HOST_CRASHED, [2])
    assert (secondary.cause, secondary.hosts) == (Cause.PEER_FAILED, [])


def test_a_survivor_that_aborts_is_not_named():
    assert [found.hosts for found in explained(f"[host 0] {SECONDARY}", f"[host 0] {SEGFAULT}")] == [[], []]


def test_interleaved_tracebacks_are_untangled():
    ours = prefixed("12:00:01 INFO [host 2] ", traceback("KeyError: 1")).splitlines()
    theirs = prefixed("12:00:01 INFO [host 0] ", traceback(SECONDARY)).splitlines()
    first = explained(*(line for pair in zip(theirs, ours, strict=True) for line in pair))[0]
    assert (first.cause, first.hosts) == (Cause.USER_ERROR, [2])
    assert "train.py" in first.evidence


def test_folded_lines_name_all_their_hosts():
    assert explained(f"[hosts 0-1, 3] {BUSY}", f"[host 6] {BUSY}")[0].hosts == [0, 1, 3, 6]


def test_rays_prefix_is_quoted_but_is_no_rank():
    (found,) = explained(f"\x1b[36m(Trainer pid=7, ip=10.0.0.2)\x1b[0m {BUSY}")
    assert found.hosts == []
    assert found.evidence == f"(Trainer pid=7, ip=10.0.0.2) {BUSY}"


@pytest.mark.parametrize("cause", [Cause.HOSTS_INDEPENDENT, Cause.HOST_STALLED, Cause.PREEMPTED])
def test_our_own_report_is_read_back(cause):
    report = GangError(Diagnosis(cause, "It went wrong.", "Mend it.", hosts=[1, 2]))
    for text in (str(report), traceback(f"tpu_ray.GangError: {report}")):
        assert [(found.cause, found.hosts) for found in explained(text)] == [(cause, [1, 2])]


def test_an_ambiguous_error_lists_what_else_it_could_be():
    assert {Cause.HOST_MISSING, Cause.NO_TPU_DRIVER} <= set(recognise(TOPOLOGY).alternatives)


def test_evidence_is_short_and_holds_no_secret():
    for padding in range(260, 300):
        (found,) = explained(f"{'x ' * 5000}postgres://me:hunter2hunter2@db/a {'y' * padding} {BUSY}{' z' * 5000}")
        assert BUSY in found.evidence
        assert "hunter" not in found.evidence
        assert len(found.evidence) < 700


@pytest.mark.parametrize(
    ("spellings", "python", "batch_size"),
    [
        ({}, "python=", "batch_size"),
        (OPTION_SPELLINGS, "--python", "batch_size"),
        (SPELLINGS, "runtime.python", "train.batch_size"),
    ],
    ids=["library", "commands", "pipeline"],
)
def test_a_fix_names_settings_as_its_reader_types_them(spellings, python, batch_size):
    use_spellings(spellings)
    assert f"point `{python}` at" in explained("ModuleNotFoundError: No module named 'jax'")[0].fix
    assert f"Lower `{batch_size}` or" in explained(ERRORS[Cause.HBM_EXHAUSTED][0])[0].fix


def test_every_fix_can_be_typed_and_none_is_destructive():
    assert set(FIXES) == set(ERRORS) == set(Cause)
    for fix in [*FIXES.values(), *(signature.fix for signature in SIGNATURES if isinstance(signature.fix, str))]:
        assert "`" in fix
        assert not re.search(r"\b(rm|p?kill|killall|lockfile)\b", fix)


@pytest.mark.parametrize("cause", Cause)
def test_every_cause_has_a_section_headed_by_an_error_that_gives_it(cause):
    (heading,) = re.findall(rf"^## `(.+)`.*\n\nCause: `{cause}`", PAGE.read_text(), re.M)
    assert causes(heading)[0] is cause
