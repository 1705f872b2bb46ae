"""Whether a job fits a slice, from the TPU compiler alone: no TPU, no cluster, and nothing allocated.

Start at `predict.py`, which runs `compiler.py` or `torch_bound.py` in a child process.
"""
