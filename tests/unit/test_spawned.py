"""The driver's handles on objects in the runtimes."""

import sys
from concurrent.futures import ThreadPoolExecutor

from tpu_ray.gang.calls import Handle, SpawnedObjects


def test_threads_that_submit_at_once_release_each_object_once():
    objects, interval = SpawnedObjects(), sys.getswitchinterval()
    for _ in range(100_000):
        objects.register(Handle())
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            taken = list(pool.map(lambda _: objects.take_released(), range(4)))
    finally:
        sys.setswitchinterval(interval)
    assert sorted(key for own in taken for key in own) == list(range(100_000))
