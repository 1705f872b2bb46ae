"""What a command shows and records while it runs. Start at `observer.py`."""
