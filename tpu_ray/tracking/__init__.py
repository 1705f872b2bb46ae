"""A run's record: written to its folder first, and from there to MLflow by a child process.

Start at `run_folder.py`, then `tracker.py`. The child is `uploader.py`, and `courier_process.py` starts it.
"""
