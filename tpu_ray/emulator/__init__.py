"""Ray nodes that this process starts on this machine: an emulated pod, or a real single-host TPU that has no Ray.

Start at `pod.py` for the first, and `single_host.py` for the second. Commands come in through `choice.py`, which
decides between these and joining a running cluster.
"""
