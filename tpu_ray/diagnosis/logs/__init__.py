"""Reads logs in any shape, and finds phrases and exceptions in them.

A log goes through `windows.py`, then `streams.py`, and is searched with `phrases.py`.
"""
