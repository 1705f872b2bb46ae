"""Ray nodes that this process starts on its own machine, for a single-host TPU or for the emulator.

Start at `node.py`. `single_host.py` is the Ray of a real TPU that has none.
"""
