"""Measured memory: readings, the probe, and the watch during training."""
