"""Connecting to Ray, and finding and reserving a slice.

Start at `reservation.py`. `bringup/` and `manifest.py` put Ray on a pod that has none.
"""
