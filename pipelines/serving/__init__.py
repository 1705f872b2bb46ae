"""A trained model as files, as an MLflow model and behind Ray Serve.

Start at `stored.py` for the files, and at `endpoint.py` for serving them.
"""
