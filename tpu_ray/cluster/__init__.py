"""Connecting to Ray, and finding and reserving a slice.

Start at `reservation.py`. `local/` starts Ray on this machine.
"""
