"""Events, the run folder and MLflow."""
