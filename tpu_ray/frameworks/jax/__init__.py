"""JAX behind the framework protocol. Start at `framework.py`; `engine.py` trains a workload."""
