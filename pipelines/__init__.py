"""The application: a staged training job, configured with Hydra."""
