"""The tpu-ray command."""
