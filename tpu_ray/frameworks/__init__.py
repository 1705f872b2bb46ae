"""One protocol, and the frameworks behind it."""
