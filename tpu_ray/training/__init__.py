"""The step loop, checkpoints and recovery."""
