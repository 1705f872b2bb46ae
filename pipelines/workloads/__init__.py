"""Reference workloads. Start at `jax_lm.py`, or at `torch_lm.py` for the same model in PyTorch."""
