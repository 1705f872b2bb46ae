"""Where a run's events go: to the terminal and the run folder, and from there to MLflow.

Start at `observer.py`, then `run_folder.py` and `mlflow/`.
"""
