"""`tpu-ray up` and `down`: Ray on a pod's VMs, over SSH. Only `roll_call` imports Ray.

Start at `sequence.py`, which asks the hosts for the steps in `remote/`.
"""
