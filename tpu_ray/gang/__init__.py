"""The driver's side of a gang: calls, their outcome and the watchdog.

Start at `gang.py`. A call goes from there through `gang.py` to `monitor.py`, which sends it to `tpu_ray.host`.
"""
