"""What a command shows and records while it runs."""
