"""The actor on each host, its runtime process and its probes. Never imports a framework.

Start at `actor.py`, which relays calls through `process.py` to `tpu_ray.runtime`.
"""
