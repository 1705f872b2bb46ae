"""A run's record: written to its folder first, and from there to MLflow by a child process."""
