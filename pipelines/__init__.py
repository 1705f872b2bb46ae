"""The application: a staged training job, configured with Hydra.

Start at `run.py`. `runner.py` takes a run through `stages/`, and `config.py` has every key.
"""
