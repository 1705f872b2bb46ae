"""A run's record: written to its folder first, and from there to MLflow by a child process.

Start at `run_folder.py`, then `tracker.py`, which starts that process, `courier.py`.
"""
