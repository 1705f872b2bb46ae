"""`tpu-ray exec`: an unmodified script on every host. Start at `execution.py`."""
