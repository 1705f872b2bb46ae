"""Measurements on the emulator. Each is a make target."""
