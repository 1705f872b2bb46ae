"""A trained model as files, as an MLflow model and behind Ray Serve."""
