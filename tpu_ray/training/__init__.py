"""The step loop, and `tpu_ray.train`.

Start at `controller.py`, on the driver. Steps are calls to `worker.py`, on the hosts.
"""
