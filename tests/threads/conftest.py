"""Tests here run the real driver and workers on a pod of threads. Each takes a moment, however long its waits."""

import pytest

from tests.standins.thread_pod import ThreadPod, without_ray
from tests.threads.jobs import train


@pytest.fixture(scope="module", autouse=True)
def _without_ray():
    with pytest.MonkeyPatch.context() as patch:
        without_ray(patch)
        yield


@pytest.fixture
def pod():
    with ThreadPod() as pod:
        yield pod


@pytest.fixture(scope="module")
def undisturbed(_without_ray):
    with ThreadPod() as pod:
        return train(pod)
