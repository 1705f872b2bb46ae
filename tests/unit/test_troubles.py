import pytest

from tpu_ray.core.errors import Cause, Diagnosis
from tpu_ray.gang.calls import GangCall, Kind
from tpu_ray.gang.failures import Troubles, Verdict

RAISED, ECHO = Cause.USER_ERROR, Cause.PEER_FAILED


def call(kind=Kind.PLAIN, replied=3):
    return GangCall("f", None, kind, replies=dict.fromkeys(range(replied)))


@pytest.mark.parametrize(
    ("causes", "calls", "waited_s", "verdict"),
    [
        ([RAISED] * 3, [call()], 0, Verdict.FAIL_THE_CALL),
        ([RAISED], [call(replied=1)], 1, Verdict.WAIT),
        ([RAISED], [call(replied=1)], 3, Verdict.STOP),
        ([RAISED], [call()], 0, Verdict.DRAIN),
        ([RAISED], [call(), call(Kind.DRAIN, replied=2)], 0, Verdict.WAIT),
        ([RAISED], [call(), call(Kind.DRAIN)], 0, Verdict.FAIL_THE_CALL),
        ([RAISED] * 3, [call(), call(replied=0)], 0, Verdict.STOP),
        ([RAISED] * 3, [call(Kind.STEP)], 0, Verdict.STOP),
        ([ECHO, RAISED], [call()], 0, Verdict.STOP),
        ([ECHO, ECHO], [call(replied=2)], 3, Verdict.WAIT),
        ([ECHO, ECHO], [call(replied=2)], 5, Verdict.BLAME_THE_QUIET),
        ([ECHO] * 3, [call()], 0, Verdict.BLAME_THE_QUIET),
    ],
)
def test_runtimes_stay_only_if_all_are_known_to_be_idle(causes, calls, waited_s, verdict):
    troubles = Troubles(num_hosts=3)
    for rank, cause in enumerate(causes):
        troubles.add(rank, Diagnosis(cause, "trouble", "fix", [rank]), now=100)
    assert troubles.verdict(calls, 100 + waited_s) is verdict
