"""Slice names and shapes, and who a host is."""
