"""Connecting to Ray, and finding and reserving a slice."""
