"""The step loop, checkpoints and recovery.

Start at `loop.py`, on the driver. Each step is a call to `trainer.py`, on the hosts.
"""
