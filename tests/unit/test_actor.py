"""A host's actor with real runtimes. It is a plain object, so it needs no Ray."""

import atexit
import os
import pickle
import signal
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
from ray.experimental.tqdm_ray import safe_print

from tests.waiting import wait_until
from tpu_ray.core.messages import Call, Exited, Reply
from tpu_ray.frameworks import framework_class
from tpu_ray.frameworks.protocol import RuntimeConfig
from tpu_ray.host.actor import MAX_CALLS, HostActor
from tpu_ray.host.status import HostStatus
from tpu_ray.runtime import serialization
from tpu_ray.runtime.context import this_runtime
from tpu_ray.slices.shape import resolve_slice

LAUNCH = RuntimeConfig(
    0, 1, resolve_slice("v4-8"), None, True, "127.0.0.1", 0, ("127.0.0.1", 1), frozenset(), {}, (), False
)


@pytest.fixture
def actor():
    actor = HostActor("test", None, {}, {})
    actor.start(1, LAUNCH, [])
    yield actor
    actor.close()


def call(actor, number, function, *args, generation=1):
    answer = actor.call(pickle.dumps((generation, *Call(number, [serialization.dumps((function, args, {}))], []))))
    return HostStatus(*pickle.loads(answer)) if answer else None


def returned(status):
    return pickle.loads(Reply(*status.messages[-1]).outcome)


def test_calls_run_in_the_order_of_their_numbers_and_bring_their_output(actor):
    with ThreadPoolExecutor(MAX_CALLS) as pool:
        answers = pool.map(lambda number: call(actor, number, print, number), reversed(range(MAX_CALLS)))
    status = sorted(answers, key=lambda status: status.number)
    replied = [Reply(*message).number for each in status for message in each.messages if isinstance(message, tuple)]
    assert replied == list(range(MAX_CALLS))
    assert "".join(each.output for each in status).split() == [str(number) for number in replied]


def test_a_reply_ends_an_open_line_unless_the_next_call_may_be_writing_it(actor, tmp_path):
    def print_when_opened(gate, text):
        gate.read_text()
        print(text, end="")

    for gate in (gates := [tmp_path / "first", tmp_path / "second"]):
        os.mkfifo(gate)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(call, actor, 0, print_when_opened, gates[0], "one")
        second = pool.submit(call, actor, 1, print_when_opened, gates[1], " line")
        wait_until(lambda: actor._runtime._next_call == 2)
        gates[0].write_text("")
        before = first.result().output
        gates[1].write_text("")
    assert (before, second.result().output) == ("", "one line\n")


def test_a_closed_actor_no_longer_looks_for_a_notice(actor):
    watchers = [thread for thread in threading.enumerate() if "_watch_for_notice" in thread.name]
    assert watchers
    actor.close()
    wait_until(lambda: not any(thread.is_alive() for thread in watchers))


def test_a_print_that_ray_has_replaced_on_the_driver_is_the_plain_one_on_the_host(actor, monkeypatch):
    monkeypatch.setattr("builtins.print", safe_print)
    assert call(actor, 0, print, "hello").output == "hello\n"
    assert returned(call(actor, 1, lambda: "ray" in sys.modules)) is False


def test_only_the_latest_progress_is_kept_however_much_goes_unread(actor):
    def run_steps():
        for step in range(5000):
            this_runtime().progress.dispatched(step)

    assert call(actor, 0, run_steps).progress.dispatched == 4999
    assert call(actor, 1, int).progress is None


def test_an_exit_answers_every_call_even_one_that_is_half_sent(actor):
    pid = returned(call(actor, 0, os.getpid))
    os.kill(pid, signal.SIGSTOP)
    assert any(HostStatus(*pickle.loads(actor.poll(1, 0))).stopped for _ in range(5))
    with ThreadPoolExecutor(3) as pool:
        pending = [pool.submit(call, actor, number, len, bytes(2**23)) for number in (1, 2, 4)]
        os.kill(pid, signal.SIGKILL)
    messages = [message for answer in pending for message in answer.result().messages]
    assert [(type(message), message.code) for message in messages] == [(Exited, -signal.SIGKILL)]


def test_busy_threads_are_read_without_the_signal_that_could_crash_them(actor, monkeypatch):
    def start_spinning():
        def spin():
            while True:
                sorted(range(9), key=lambda number: -number)

        threading.Thread(target=spin, daemon=True).start()
        if os.fork() == 0:
            spin()

    call(actor, 0, start_spinning)
    monkeypatch.setattr("tpu_ray.host.probes.stack.catches", lambda pid, number: False)
    monkeypatch.setattr("tpu_ray.host.probes.stack._ask_py_spy", lambda pid: [])
    wait_until(lambda: any("in spin" in frame for child in actor.inspect()[1].children for frame in child.frames))


def test_a_request_for_an_earlier_runtime_never_reaches_the_next(actor):
    for generation in range(2, 12):
        actor.start(generation, LAUNCH, [])
        assert call(actor, 0, os._exit, 1, generation=generation - 1) is None
        assert returned(call(actor, 0, abs, -3, generation=generation)) == 3


def test_an_idle_runtime_runs_its_exit_handlers_without_waiting_for_its_threads_and_pools(actor):
    def leave_things_behind():
        atexit.register(print, "closed the chips")
        threading.Thread(target=threading.Event().wait).start()
        sys.pool = ProcessPoolExecutor(1)
        sys.pool.submit(int).result()

    call(actor, 0, leave_things_behind)
    wait_until(lambda: actor.exit_runtime(1))
    output, exited = actor.stop()
    assert (output, exited.code) == ("closed the chips\n", 0)


@pytest.mark.slow
def test_a_thread_that_is_inside_jax_does_not_turn_the_exit_into_a_crash(actor):
    def prefetch_for_ever():
        import jax
        import numpy as np

        double, started = jax.jit(lambda x: x * 2), threading.Event()

        def prefetch():
            while True:
                double(jax.device_put(np.ones((500, 500)))).block_until_ready()
                started.set()

        threading.Thread(target=prefetch, daemon=True).start()
        started.wait()

    call(actor, 0, prefetch_for_ever)
    wait_until(lambda: actor.exit_runtime(1))
    assert actor.stop()[0] == ""


def test_a_runtime_that_does_not_exit_can_still_be_killed(actor):
    pid = returned(call(actor, 0, lambda: atexit.register(threading.Event().wait) and os.getpid()))
    assert not actor.exit_runtime(0.1)
    actor.stop()
    assert not psutil.pid_exists(pid)


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["jax", "torch_xla"])
def test_thread_pools_work_in_a_runtime_that_is_forked_after_the_imports(framework):
    def multiply():
        import numpy as np

        square = np.ones((600, 600), np.float32)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(4)
            square = (torch.from_numpy(square) @ torch.from_numpy(square) / 600).exp().log().numpy()
        return round(float((square @ square).mean()))

    actor = HostActor("test", None, {"OMP_NUM_THREADS": "4", "OPENBLAS_NUM_THREADS": "4"}, {})
    preload = (*framework_class(framework).modules, *framework_class(framework).training_modules)
    try:
        for generation in (1, 2):
            actor.start(generation, replace(LAUNCH, framework=framework, preload=preload), [])
            assert returned(call(actor, 0, multiply, generation=generation)) == 600
    finally:
        actor.close()
