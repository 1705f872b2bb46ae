"""The tpu-ray command. Start at `main.py`, which has every command's arguments."""
