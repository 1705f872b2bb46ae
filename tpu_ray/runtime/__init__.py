"""The process that owns a host's chips and runs the user's code. Never imports Ray."""
