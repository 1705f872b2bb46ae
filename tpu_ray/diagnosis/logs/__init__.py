"""Reads logs in any shape, and finds phrases and exceptions in them."""
