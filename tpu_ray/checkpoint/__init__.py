"""Checkpoints: the folder that holds them, whose they are, and how a gang saves and restores them.

Start at `store.py`. `manager.py` is the driver's side, and `writer.py` the hosts'. `snapshots.py` and
`snapshot_writer.py` are the same two sides of snapshots in host memory.
"""
