"""The process that owns a host's chips and runs the user's code. Never imports Ray.

Start at `main.py`, which runs the calls. `fork_server.py` makes the process.
"""
