"""`tpu-ray up` and `down`: Ray on a pod's VMs, over SSH. Only `roll_call` imports Ray."""
