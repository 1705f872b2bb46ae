"""From the run folder to MLflow, through a child process.

Start at `tracker.py`, in the driver. The child is `uploader.py`.
"""
