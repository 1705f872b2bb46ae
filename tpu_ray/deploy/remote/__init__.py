"""The hosts' side. It runs from a zip file on the image's own Python, so: 3.8, and the standard library alone.

Start at `steps.py`.
"""
