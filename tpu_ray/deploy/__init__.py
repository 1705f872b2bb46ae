"""Getting a cluster: Ray on a pod's VMs over SSH, a manifest for GKE, or the choice that `--cluster` stands for.

Start at `up.py`, which asks the hosts for the steps in `remote/`. Only `wait_for_nodes` and `connect` import Ray.
"""
