"""A pod of real Ray nodes on this machine.

Start at `pod.py`. `choice.py` decides whether a command emulates or joins a cluster.
"""
