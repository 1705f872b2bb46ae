"""When the watchdog speaks, on a clock of the test's own."""

from tpu_ray.core.messages import Phase, Progress
from tpu_ray.core.timeouts import Timeouts
from tpu_ray.gang.calls import GangCall, Kind
from tpu_ray.gang.watchdog import Watchdog


def alarms(progress, until=4000, kind=Kind.STEP, changes=None, stopped=False):
    """The seconds at which it warns, and the one at which it gives up."""
    watchdog, call, warnings = Watchdog(Timeouts(), 2, 0), GangCall("step", None, kind), []
    for rank, own in enumerate(progress):
        watchdog.observe(rank, own, 0)
    watchdog.observe_process(1, stopped)
    for now in range(1, until):
        if changes and now in changes:
            watchdog.observe(1, changes[now], now)
        if alarm := watchdog.check(call, now):
            if alarm.fatal:
                return warnings, now
            warnings.append(now)
    return warnings, None


SHORT = Progress(9, 8, longest_step_s=0.05)
COMPILING = Progress(9, 8, Phase.COMPILING, 0.05)


def test_short_steps_are_reported_within_15_s_and_fatal_after_120():
    assert alarms([SHORT, SHORT]) == ([11], 121)


def test_long_steps_get_more():
    assert alarms([Progress(9, 8, longest_step_s=60)] * 2) == ([181], 601)


def test_one_hosts_long_compile_is_no_alarm_for_any_and_the_clock_starts_again_after_it():
    assert alarms([SHORT, COMPILING], changes={700: SHORT}) == ([711], 821)


def test_a_compile_has_a_deadline_too_and_does_not_excuse_a_stopped_host():
    assert alarms([SHORT, COMPILING])[1] == 1801
    assert alarms([SHORT, COMPILING], stopped=True)[1] == 121


def test_a_call_that_never_reports_is_only_warned_of_and_ever_more_rarely():
    assert alarms([Progress()] * 2, kind=Kind.PLAIN) == ([121, 241, 481, 961, 1921, 3841], None)


def test_each_call_gets_the_first_allowance_for_silence():
    watchdog = Watchdog(Timeouts(), 2, 0)
    assert watchdog.check(GangCall("first", None, number=0), 121)
    assert watchdog.check(GangCall("second", None, number=1, began=1000), 1121)
