"""The driver's side of a gang: calls, the watchdog and recovery.

Start at `gang.py`. A call goes from there through `controller.py` to `dispatcher.py`, which sends it to `tpu_ray.host`.
"""
