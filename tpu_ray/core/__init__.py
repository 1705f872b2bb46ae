"""What every other package builds on: errors, messages, deadlines, redaction, text and files."""
