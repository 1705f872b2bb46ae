import pytest

from tpu_ray.core.errors import Cause, Diagnosis
from tpu_ray.gang.calls import GangCall, Kind
from tpu_ray.gang.failures import FailureDecision, FailureTracker

RAISED, SECONDARY = Cause.USER_ERROR, Cause.PEER_FAILED


def call(kind=Kind.PLAIN, replied=3):
    return GangCall("f", None, kind, replies=dict.fromkeys(range(replied)))


@pytest.mark.parametrize(
    ("causes", "calls", "waited_s", "decision"),
    [
        ([RAISED] * 3, [call()], 0, FailureDecision.FAIL_THE_CALL),
        ([RAISED], [call(replied=1)], 1, FailureDecision.WAIT),
        ([RAISED], [call(replied=1)], 3, FailureDecision.STOP),
        ([RAISED], [call()], 0, FailureDecision.DRAIN),
        ([RAISED], [call(), call(Kind.DRAIN, replied=2)], 0, FailureDecision.WAIT),
        ([RAISED], [call(), call(Kind.DRAIN)], 0, FailureDecision.FAIL_THE_CALL),
        ([RAISED] * 3, [call(), call(replied=0)], 0, FailureDecision.STOP),
        ([RAISED] * 3, [call(Kind.STEP)], 0, FailureDecision.STOP),
        ([SECONDARY, RAISED], [call()], 0, FailureDecision.STOP),
        ([SECONDARY, SECONDARY], [call(replied=2)], 3, FailureDecision.WAIT),
        ([SECONDARY, SECONDARY], [call(replied=2)], 5, FailureDecision.SUSPECT_SILENT_HOSTS),
        ([SECONDARY] * 3, [call()], 0, FailureDecision.SUSPECT_SILENT_HOSTS),
    ],
)
def test_runtimes_stay_only_if_all_are_known_to_be_idle(causes, calls, waited_s, decision):
    failures = FailureTracker(num_hosts=3)
    for rank, cause in enumerate(causes):
        failures.add(rank, Diagnosis(cause, "trouble", "fix", [rank]), now=100)
    assert failures.decide(calls, 100 + waited_s) is decision
