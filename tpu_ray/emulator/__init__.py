"""An emulated pod on this machine. No real cluster needs any of it. Start at `pod.py`."""
