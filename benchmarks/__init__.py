"""Measurements on the emulator. `__main__.py` runs the comparisons; docs/performance.md has the figures."""
