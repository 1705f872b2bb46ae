"""A trained model as files, as an MLflow model and behind Ray Serve.

Start at `stored.py` for the files, at `endpoint.py` for serving them, and at `batching.py` for how text is made.
"""
