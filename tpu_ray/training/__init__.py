"""The step loop, checkpoints and recovery.

Start at `loop.py`, on the driver. Steps are calls to `trainer.py`, on the hosts.
"""
