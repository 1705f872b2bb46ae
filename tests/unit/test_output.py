"""One log from many hosts."""

import subprocess
import sys
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tpu_ray.core.text import plain, ranges
from tpu_ray.gang.observer import is_noise
from tpu_ray.gang.output import HostOutput, fold
from tpu_ray.host.status import OutputBuffer


def test_identical_lines_are_folded_even_after_lines_that_differ():
    printed = {0: ["mine", "same"], 1: ["other", "more", "same"], 2: ["same"]}
    assert list(fold(printed)) == [([0], "mine"), ([1], "other"), ([1], "more"), ([0, 1, 2], "same")]


@given(st.dictionaries(st.integers(0, 5), st.lists(st.sampled_from("abc"), max_size=8)))
def test_folding_loses_nothing_and_keeps_each_hosts_order(printed):
    folded = list(fold(printed))
    assert {rank: [line for ranks, line in folded if rank in ranks] for rank in printed} == printed


@given(st.text())
def test_nothing_that_a_terminal_obeys_is_left(text):
    assert all(character in "\t\n" or 32 <= ord(character) != 127 for character in plain(f"\x1b[2J{text}\x1b]0;x\x07"))


def test_a_line_waits_for_its_end_and_an_endless_one_is_cut():
    buffer = OutputBuffer()
    buffer.add("one\ntwo é".encode()[:-1])
    assert buffer.take_lines() == "one\n"
    buffer.add("é".encode()[-1:] + b"\n")
    assert buffer.take_lines() == "two é\n"
    for _ in range(300):
        buffer.add(b"x" * 2**16)
    assert 2**16 < len(buffer.take_lines()) < 5 * 2**20


def test_a_scripts_own_absl_log_is_not_noise():
    assert is_noise("I0000 00:00:1725383433.302361    2870 pjrt_api.cc:78] PJRT_Api is set")
    assert not is_noise("I1225 06:30:21.123456 140234567 train.py:88] step 10 loss 2.3")


def test_closing_twice_waits_for_nothing():
    shown, others = [], set(threading.enumerate())
    output = HostOutput(shown.extend)
    [thread] = [new for new in set(threading.enumerate()) - others if new.name == "tpu-ray-output"]
    output.add(0, "last\n")
    output.close()
    thread.join()
    output._changed.wait_for = lambda *_: pytest.fail("waited for a thread that has ended")
    output.close()
    assert shown == [([0], "last")]


def test_ranks_stay_short():
    assert ranges([5, 0, 1, 2]) == "0-2, 5"
    assert ranges(range(0, 1024, 2)).endswith("14 and 504 more")


def test_output_goes_on_after_a_failure_to_show_it():
    shown = []

    def show(lines):
        shown.extend(lines)
        raise KeyError

    output = HostOutput(show)
    for text in ("one\n", "two\n"):
        output.add(0, text)
        output.flush()
    output.close()
    assert shown == [([0], "one"), ([0], "two")]


def test_a_library_imported_while_ray_is_kept_quiet_does_not_close_stderr():
    script = """
import logging.config, sys
from tpu_ray.cluster.connection import ray_kept_quiet
with ray_kept_quiet():
    import absl.logging
logging.config.dictConfig({"version": 1})
print("still open", file=sys.stderr)
"""
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr == "still open\n"
