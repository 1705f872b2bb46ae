"""Measured memory: readings, the probe, and the watch during training.

Start at `measure.py`. Predicted memory is in `tpu_ray.fit`.
"""
