"""Our signal handlers stay in the process that set them."""

import multiprocessing
import signal

from tpu_ray.core.signals import Interrupts


def test_a_child_that_a_stage_forks_can_be_terminated_at_once():
    interrupts = Interrupts()
    with interrupts.installed(lambda: None), interrupts.deferred(print):
        for _ in range(5):
            child = multiprocessing.get_context("fork").Process(target=signal.pause)
            child.start()
            child.terminate()
            child.join(20)
            child.kill()
            assert child.exitcode == -signal.SIGTERM
        signal.raise_signal(signal.SIGTERM)
    assert interrupts.received is signal.SIGTERM
