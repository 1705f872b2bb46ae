"""Slice names and shapes, and who a host is. Start at `shape.py` for the first, and `identity.py` for the second."""
