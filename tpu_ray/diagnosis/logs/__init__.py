"""Reads logs in any shape, and finds phrases and exceptions in them.

A log goes through `files.py`, `entries.py`, `windows.py` and `streams.py`, and is searched with `phrases.py`.
"""
