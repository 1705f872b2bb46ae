"""torch_xla behind the framework protocol.

Start at `framework.py`. `engine.py` trains a workload, and `scripts.py` watches an unmodified script.
"""
